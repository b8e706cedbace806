{{/* The operator and `kubectl orderly` derive the names of other objects from this one. */}}
{{- define "orderlymq.name" -}}
{{- $name := .Values.fullnameOverride | default .Release.Name -}}
{{- if not (regexMatch "^[a-z]([a-z0-9-]{0,43}[a-z0-9])?$" $name) -}}
{{- fail "the release's name must be up to 45 lower-case letters, digits or hyphens and begin with a letter; or set fullnameOverride" -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "orderlymq.selector" -}}
orderlymq.io/release: {{ include "orderlymq.name" (first .) | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ COMPONENT). It has no version, so that a new chart alone restarts no pod. */}}
{{- define "orderlymq.labels" -}}
app.kubernetes.io/name: orderlymq
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{ include "orderlymq.selector" . }}
{{- end }}

{{/* Takes (list $ NAME_SUFFIX COMPONENT). */}}
{{- define "orderlymq.metadata" -}}
name: {{ printf "%s%s" (include "orderlymq.name" (first .)) (index . 1) | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "orderlymq.labels" (list (first .) (last .)) | nindent 2 }}
{{- end }}

{{/* Takes (list $ SHARD). */}}
{{- define "orderlymq.zone" -}}
{{- $zones := (first .).Values.broker.zones -}}
{{- if lt (last .) (len $zones) }}{{ index $zones (last .) }}{{ end -}}
{{- end }}

{{/* Takes (list $ SHARD). Where clients are told to find the shard. */}}
{{- define "orderlymq.advertised" -}}
{{- $ := first . -}}
{{- $addresses := $.Values.external.addresses -}}
{{- if not $addresses -}}
{{ include "orderlymq.name" $ }}-{{ last . }}.{{ $.Release.Namespace }}.svc:9876
{{- else if lt (len $addresses) (int $.Values.broker.shards) -}}
{{- fail "external.addresses needs one address for each of broker.shards" -}}
{{- else -}}
{{ index $addresses (last .) }}
{{- end -}}
{{- end }}

{{/* The arguments that the operator and the hook share. */}}
{{- define "orderlymq.installationArgs" -}}
- --release={{ include "orderlymq.name" . }}
{{- range until (int .Values.broker.shards) }}
- --shard={{ include "orderlymq.advertised" (list $ .) }}{{ with include "orderlymq.zone" (list $ .) }}@{{ . }}{{ end }}
{{- end }}
{{- end }}

{{/* Takes (list $ VALUES), where VALUES is .Values.broker or .Values.operator. */}}
{{- define "orderlymq.pod" -}}
{{- $ := first . -}}
enableServiceLinks: false
securityContext:
  {{- toYaml $.Values.podSecurityContext | nindent 2 }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $field, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes what orderlymq.pod does. It ends inside `env`, for the caller to add to. */}}
{{- define "orderlymq.container" -}}
{{- $ := first . -}}
image: "{{ $.Values.image.repository }}:{{ $.Values.image.tag | default $.Chart.AppVersion }}"
imagePullPolicy: {{ $.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ toJson (last .).resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
env:
  - {name: ORDERLY_LOG, value: {{ quote $.Values.log.filter }}}
  - {name: ORDERLY_LOG_FORMAT, value: {{ $.Values.log.format }}}
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
{{- end }}

{{- define "orderlymq.authSecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-auth" (include "orderlymq.name" .)) }}
{{- end }}

{{- define "orderlymq.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "orderlymq.name" .)) }}
{{- end }}

{{- define "orderlymq.tlsName" -}}
{{ .Values.tls.serverName | default (printf "%s.%s.svc" (include "orderlymq.name" .) .Release.Namespace) }}
{{- end }}

{{/* A pod's spec up to its one container's `args`. Any `orderly` command in it is the administrator's, over TLS. */}}
{{- define "orderlymq.adminPod" -}}
{{ include "orderlymq.pod" (list . .Values.operator) }}
volumes:
  - name: authority
    secret: {secretName: {{ include "orderlymq.tlsSecret" . }}, items: [{key: ca.crt, path: ca.crt}]}
containers:
  - name: orderly
    volumeMounts: [{name: authority, mountPath: /etc/orderlymq, readOnly: true}]
    {{- include "orderlymq.container" (list . .Values.operator) | nindent 4 }}
      - {name: ORDERLY_SERVER, value: "{{ include "orderlymq.name" . }}.{{ .Release.Namespace }}.svc:9876"}
      - {name: ORDERLY_TLS_CA, value: /etc/orderlymq/ca.crt}
      - {name: ORDERLY_TLS_NAME, value: {{ include "orderlymq.tlsName" . | quote }}}
      {{- if .Values.auth.enabled }}
      - name: ORDERLY_ACCESS_KEY
        valueFrom: {secretKeyRef: {name: {{ include "orderlymq.authSecret" . }}, key: adminAccessKey}}
      - name: ORDERLY_SECRET_KEY
        valueFrom: {secretKeyRef: {name: {{ include "orderlymq.authSecret" . }}, key: adminSecretKey}}
      {{- end }}
{{- end }}
