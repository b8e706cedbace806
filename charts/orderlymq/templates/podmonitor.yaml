{{- if .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "orderlymq.metadata" (list . "" "monitoring") | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels: {orderlymq.io/release: {{ include "orderlymq.name" . | quote }}}
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [broker, operator]}]
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_orderlymq_io_release], targetLabel: release}
{{- end }}
