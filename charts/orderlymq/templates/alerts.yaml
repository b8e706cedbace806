{{- if .Values.monitoring.alerts }}
{{- $name := include "orderlymq.name" . }}
{{- $ours := printf "{namespace=%q,release=%q}" .Release.Namespace $name }}
{{- $describe := printf "kubectl -n %s exec deploy/%s-operator -- orderly describe" .Release.Namespace $name }}
{{- $group := "{{ $labels.group }}" }}
{{- $topic := "{{ $labels.topic }}" }}
{{- $shard := "{{ $labels.shard }}" }}
{{- $pods := printf "kubectl -n %s get pods -l orderlymq.io/shard=%s" .Release.Namespace $shard }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "orderlymq.metadata" (list . "" "monitoring") | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    - name: orderlymq
      rules:
        - alert: OrderlyMQBlocked
          expr: max by (namespace, release, group) (orderlymq_group_blocked_seconds{{ $ours }}) > 60
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: A message of group {{ $group }} holds up its key or queue.
            description: "The condition Blocked names the remedy: {{ $describe }} group '{{ $group }}'"
        - alert: OrderlyMQLagGrowing
          expr: >-
            deriv((sum by (namespace, release, group) (orderlymq_group_lag{{ $ours }}))[10m:30s]) > 0
            and max by (namespace, release, group) (orderlymq_group_oldest_seconds{{ $ours }}) > 300
            unless max by (namespace, release, group) (orderlymq_group_paused{{ $ours }}) == 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Group {{ $group }} is five minutes behind and falling further.
            description: "{{ $describe }} group '{{ $group }}'"
        - alert: OrderlyMQRetrying
          expr: sum by (namespace, release, group) (rate(orderlymq_group_failed_attempts_total{{ $ours }}[5m])) > 0.1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Handlers of group {{ $group }} keep failing.
            description: "{{ $describe }} group '{{ $group }}'"
        - alert: OrderlyMQDeadLetters
          expr: sum by (namespace, release, group) (orderlymq_group_dead_letters{{ $ours }}) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Group {{ $group }} has dead letters to redrive or discard.
            description: "{{ $describe }} group '{{ $group }}'"
        - alert: OrderlyMQNoLeader
          expr: >-
            max by (namespace, release, shard) (orderlymq_shard_leader{{ $ours }}) == 0
            or max by (namespace, release, shard) (orderlymq_operator_shard_reachable{{ $ours }}) == 0
          for: 30s
          labels: {severity: critical}
          annotations:
            summary: Shard {{ $shard }} has no leader, so its queues stand still.
            description: "{{ $pods }}"
        - alert: OrderlyMQReplicasBehind
          expr: >-
            max by (namespace, release, shard) (orderlymq_shard_replicas_in_sync{{ $ours }})
            < max by (namespace, release, shard) (orderlymq_shard_replicas_wanted{{ $ours }})
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: A replica of shard {{ $shard }} is down or behind.
            description: "{{ $pods }}"
        - alert: OrderlyMQDiskLow
          expr: min by (namespace, release, shard) (orderlymq_disk_free_bytes{{ $ours }} / orderlymq_disk_size_bytes{{ $ours }}) < 0.2
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Shard {{ $shard }} has less than a fifth of its disk free.
            description: "Grow its volumes, or see what holds old messages: {{ $describe }} topics"
        - alert: OrderlyMQSendsRefused
          expr: >-
            max by (namespace, release, shard) (orderlymq_disk_full{{ $ours }}) == 1
            or max by (namespace, release, shard, topic) (orderlymq_topic_over_quota{{ $ours }}) == 1
          for: 30s
          labels: {severity: critical}
          annotations:
            summary: Shard {{ $shard }} refuses sends, because its disk or a topic's quota is full.
            description: "The condition Full names the remedy: {{ $describe }} topics {{ $topic }}"
        - alert: OrderlyMQRetentionHeld
          expr: max by (namespace, release, topic, group) (orderlymq_topic_retained{{ $ours }}) == 1
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: Group {{ $group }} keeps messages of {{ $topic }} past their retention.
            description: "{{ $describe }} group '{{ $group }}'"
        - alert: OrderlyMQOperatorDown
          expr: absent(orderlymq_operator_leader{{ $ours }} == 1)
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: No operator leads {{ $name }}. Messages flow, but status is out of date.
            description: kubectl -n {{ .Release.Namespace }} logs deploy/{{ $name }}-operator
{{- end }}
