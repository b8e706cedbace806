{{- /*
Runs before every install, upgrade and rollback. It has the brokers agree to the version and the size before any pod
goes, generates the Secrets that are missing, and brings the CRDs up to date. Its rights last only while it runs.
*/}}
{{- define "orderlymq.hook" -}}
annotations:
  helm.sh/hook: pre-install,pre-upgrade,pre-rollback
  helm.sh/hook-weight: "{{ . }}"
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  helm.sh/hook-output-log-policy: hook-failed
{{- end }}
{{- $name := include "orderlymq.name" . }}
{{- $namespace := .Release.Namespace }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" (printf "%s-prepare" $name) "namespace" $namespace) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "orderlymq.metadata" (list . "-prepare" "prepare") | nindent 2 }}
  {{- include "orderlymq.hook" -1 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "orderlymq.metadata" (list . "-prepare" "prepare") | nindent 2 }}
  {{- include "orderlymq.hook" -1 | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [statefulsets], verbs: [list]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-tls], verbs: [update]}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames:
      {{- range list "auth" "tls" "ca" "peer-tls" }}
      - {{ $name }}-{{ . }}
      {{- end }}
      {{- range compact (list .Values.auth.existingSecret .Values.tls.existingSecret) }}
      - {{ quote . }}
      {{- end }}
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "orderlymq.metadata" (list . "-prepare" "prepare") | nindent 2 }}
  {{- include "orderlymq.hook" -1 | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-prepare}
subjects: {{ toJson $subjects }}
{{- if .Values.crds.install }}
{{- $role := printf "orderlymq:%s:%s:prepare" $namespace $name | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  {{- include "orderlymq.hook" -1 | nindent 2 }}
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [topics.orderlymq.io, consumergroups.orderlymq.io]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  {{- include "orderlymq.hook" -1 | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects: {{ toJson $subjects }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "orderlymq.metadata" (list . "-prepare" "prepare") | nindent 2 }}
  {{- include "orderlymq.hook" 0 | nindent 2 }}
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels:
        {{- include "orderlymq.labels" (list . "prepare") | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ $name }}-prepare
      {{- include "orderlymq.pod" (list . .Values.operator) | nindent 6 }}
      containers:
        - name: prepare
          {{- include "orderlymq.container" (list . .Values.operator) | nindent 10 }}
          args:
            - prepare
            {{- include "orderlymq.installationArgs" . | nindent 12 }}
            - --replicas={{ .Values.broker.replicas }}
            {{- if .Values.crds.install }}
            - --crds
            {{- end }}
            {{- if and .Values.auth.enabled (not .Values.auth.existingSecret) }}
            - --users
            {{- end }}
            {{- if not .Values.tls.existingSecret }}
            {{- $names := list (include "orderlymq.tlsName" .) (printf "*.%s-brokers.%s.svc" $name $namespace) }}
            {{- $services := list $name }}
            {{- range until (int .Values.broker.shards) }}{{ $services = append $services (printf "%s-%d" $name .) }}{{ end }}
            {{- range $services }}
            {{- $service := printf "%s.%s" . $namespace }}
            {{- $names = concat $names (list . $service (printf "%s.svc" $service) (printf "%s.svc.%s" $service $.Values.clusterDomain)) }}
            {{- end }}
            {{- range .Values.external.addresses }}{{ $names = append $names (splitList ":" . | first) }}{{ end }}
            {{- range uniq $names }}
            - --certificate-name={{ . }}
            {{- end }}
            {{- end }}
