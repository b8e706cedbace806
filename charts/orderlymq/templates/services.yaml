# Where clients begin. Shard 0 tells them of the others.
apiVersion: v1
kind: Service
metadata:
  {{- include "orderlymq.metadata" (list . "" "broker") | nindent 2 }}
spec:
  selector:
    {{- include "orderlymq.selector" (list . "broker") | nindent 4 }}
    orderlymq.io/shard: "0"
  ports:
    - {name: remoting, port: 9876}
    - {name: grpc, port: 8081}
    - {name: http, port: 8080}
---
# Gives each broker pod a name, by which replicas find each other before any is ready.
apiVersion: v1
kind: Service
metadata:
  {{- include "orderlymq.metadata" (list . "-brokers" "broker") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "orderlymq.selector" (list . "broker") | nindent 4 }}
  ports:
    - {name: peers, port: 9877}
    - {name: remoting, port: 9876}
{{- $external := .Values.external }}
{{- range $shard := until (int .Values.broker.shards) }}
---
# The shard's stable address. Any ready replica relays to the leader.
apiVersion: v1
kind: Service
metadata:
  {{- include "orderlymq.metadata" (list $ (printf "-%d" $shard) "broker") | nindent 2 }}
    orderlymq.io/shard: "{{ $shard }}"
  annotations:
    {{- merge (dict "orderlymq.io/advertised" (include "orderlymq.advertised" (list $ $shard))) $external.annotations | toYaml | nindent 4 }}
spec:
  type: {{ $external.type }}
  selector:
    {{- include "orderlymq.selector" (list $ "broker") | nindent 4 }}
    orderlymq.io/shard: "{{ $shard }}"
  ports:
    - {name: remoting, port: 9876{{ if lt $shard (len $external.nodePorts) }}, nodePort: {{ index $external.nodePorts $shard }}{{ end }}}
    - {name: grpc, port: 8081}
    - {name: http, port: 8080}
{{- end }}
