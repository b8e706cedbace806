{{- if .Values.monitoring.dashboard }}
{{- $name := include "orderlymq.name" . }}
{{- $ours := printf "namespace=%q,release=%q" .Release.Namespace $name }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- range $index, $panel := .Files.Get "panels.yaml" | fromYamlArray }}
{{- $panels = append $panels (dict
  "id" (add1 $index) "type" "timeseries" "title" .title "datasource" $source
  "gridPos" (dict "x" (mul 8 (mod $index 3)) "y" (mul 8 (div $index 3)) "w" 8 "h" 8)
  "fieldConfig" (dict "defaults" (dict "unit" .unit "min" 0) "overrides" list)
  "targets" (list (dict "refId" "A" "expr" (replace "OURS" $ours .query) "legendFormat" .legend))) }}
{{- end }}
{{- $id := printf "%s.%s" $name .Release.Namespace }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "orderlymq.metadata" (list . "-dashboard" "monitoring") | nindent 2 }}
    grafana_dashboard: "1"
data:
  orderlymq-{{ $id }}.json: |
    {{- dict
      "uid" (sha1sum $id) "title" (printf "OrderlyMQ %s" $id) "schemaVersion" 39 "refresh" "30s" "panels" $panels
      "time" (dict "from" "now-1h" "to" "now")
      "templating" (dict "list" (list (dict "name" "datasource" "type" "datasource" "query" "prometheus")))
      | toPrettyJson | nindent 4 }}
{{- end }}
