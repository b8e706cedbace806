{{- $name := include "orderlymq.name" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "orderlymq.metadata" (list . "-operator" "operator") | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels:
      {{- include "orderlymq.selector" (list . "operator") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "orderlymq.labels" (list . "operator") | nindent 8 }}
        {{- with .Values.operator.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.operator.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}-operator
      {{- include "orderlymq.adminPod" . | nindent 6 }}
          args:
            - operator
            {{- include "orderlymq.installationArgs" . | nindent 12 }}
            {{- range .Values.watchNamespaces | default (list .Release.Namespace) }}
            - --watch={{ . }}
            {{- end }}
          ports: [{name: metrics, containerPort: 9090}]
          readinessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 20, timeoutSeconds: 10}
