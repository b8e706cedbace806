{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $release := dict "orderlymq.io/release" (include "orderlymq.name" $) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "orderlymq.metadata" (list $ "" "broker") | nindent 2 }}
spec:
  podSelector: {matchLabels: {{ toJson $release }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9877}]
      from: [{podSelector: {matchLabels: {{ include "orderlymq.selector" (list $ "broker") | fromYaml | toJson }}}}]
    - ports: [{port: 9876}, {port: 8081}, {port: 8080}]
      {{- with .clients }}
      from: {{ append . (dict "podSelector" (dict "matchLabels" $release)) | toJson }}
      {{- end }}
    - ports: [{port: 9090}]
      {{- with .monitoring }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
