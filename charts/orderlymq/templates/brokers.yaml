{{- $name := include "orderlymq.name" . }}
{{- $broker := .Values.broker }}
{{- if and (eq $broker.flush "Async") (gt (int $broker.replicas) 1) }}
{{- fail "broker.flush: Async needs broker.replicas: 1, because a replica that forgot a write could make its shard lose others" }}
{{- end }}
# Only a shard's founding reads this. It is kept out of the pods' template so that resizing restarts none of them.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "orderlymq.metadata" (list . "-founding" "broker") | nindent 2 }}
data:
  replicas: {{ quote $broker.replicas }}
{{- range $shard := until (int $broker.shards) }}
{{- $selector := merge (include "orderlymq.selector" (list $ "broker") | fromYaml) (dict "orderlymq.io/shard" (toString $shard)) }}
{{- $scheduling := deepCopy $broker }}
{{- with include "orderlymq.zone" (list $ $shard) }}
{{- $_ := set $scheduling.nodeSelector "topology.kubernetes.io/zone" . }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "orderlymq.metadata" (list $ (printf "-%d" $shard) "broker") | nindent 2 }}
    orderlymq.io/shard: "{{ $shard }}"
  # How `kubectl orderly` and the next upgrade's hook get in.
  annotations:
    orderlymq.io/tls-secret: {{ include "orderlymq.tlsSecret" $ }}
    orderlymq.io/tls-name: {{ include "orderlymq.tlsName" $ | quote }}
    {{- if $.Values.auth.enabled }}
    orderlymq.io/auth-secret: {{ include "orderlymq.authSecret" $ }}
    {{- end }}
spec:
  replicas: {{ $broker.replicas }}
  serviceName: {{ $name }}-brokers
  # No replica is ready without a majority, so none can wait for another.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels:
        {{- include "orderlymq.labels" (list $ "broker") | nindent 8 }}
        {{- merge (dict "orderlymq.io/shard" (toString $shard)) $broker.podLabels | toYaml | nindent 8 }}
      {{- with $broker.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      {{- include "orderlymq.pod" (list $ $scheduling) | nindent 6 }}
      {{- if not $broker.affinity }}
      {{- $apart := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $selector) }}
      affinity:
        podAntiAffinity:
          {{- if $broker.requireSeparateNodes }}
          requiredDuringSchedulingIgnoredDuringExecution: [{{ toJson $apart }}]
          {{- else }}
          preferredDuringSchedulingIgnoredDuringExecution: [{weight: 100, podAffinityTerm: {{ toJson $apart }}}]
          {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {{ toJson $selector }}}
      containers:
        - name: broker
          {{- include "orderlymq.container" (list $ $broker) | nindent 10 }}
            - {name: ORDINAL, valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}}
            - {name: REPLICAS, valueFrom: {configMapKeyRef: {name: {{ $name }}-founding, key: replicas}}}
            {{- /* An older image ignores a variable, but fails on a flag. --reuse-values may bring neither key. */}}
            - {name: ORDERLY_FEATURE_LEVEL_DELAY, value: {{ $broker.featureLevelDelay | default "20m" | quote }}}
            {{- with $broker.featureLevel }}
            - {name: ORDERLY_FEATURE_LEVEL, value: {{ int . | quote }}}
            {{- end }}
          args:
            - broker
            - --managed
            - --data=/var/lib/orderlymq/data
            - --listen=0.0.0.0
            - --flush={{ $broker.flush }}
            - --shard={{ $shard }}
            - --name=$(POD_NAME)
            - --ordinal=$(ORDINAL)
            - --replicas=$(REPLICAS)
            - --peers={{ $name }}-{{ $shard }}-{}.{{ $name }}-brokers.{{ $.Release.Namespace }}.svc
            - --peer-tls-dir=/etc/orderlymq/peer-tls
            - --tls-dir=/etc/orderlymq/tls
            {{- if $.Values.tls.required }}
            - --require-tls
            {{- end }}
            - {{ ternary "--users=/etc/orderlymq/auth/users.yaml" "--allow-anonymous" $.Values.auth.enabled }}
          ports:
            - {name: remoting, containerPort: 9876}
            - {name: grpc, containerPort: 8081}
            - {name: http, containerPort: 8080}
            - {name: peers, containerPort: 9877}
            - {name: metrics, containerPort: 9090}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 1, timeoutSeconds: 3, failureThreshold: 4}
          volumeMounts:
            - {name: data, mountPath: /var/lib/orderlymq}
            - {name: peer-tls, mountPath: /etc/orderlymq/peer-tls, readOnly: true}
            - {name: tls, mountPath: /etc/orderlymq/tls, readOnly: true}
            {{- if $.Values.auth.enabled }}
            - {name: auth, mountPath: /etc/orderlymq/auth, readOnly: true}
            {{- end }}
      volumes:
        - {name: peer-tls, secret: {secretName: {{ $name }}-peer-tls}}
        - {name: tls, secret: {secretName: {{ include "orderlymq.tlsSecret" $ }}}}
        {{- if $.Values.auth.enabled }}
        - {name: auth, secret: {secretName: {{ include "orderlymq.authSecret" $ }}}}
        {{- end }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ $broker.storage.size }}}}
        {{- with $broker.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
{{- if gt (int $broker.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "orderlymq.metadata" (list $ (printf "-%d" $shard) "broker") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
{{- end }}
