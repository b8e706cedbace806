{{- $name := include "orderlymq.name" . }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" (printf "%s-operator" $name) "namespace" .Release.Namespace) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "orderlymq.metadata" (list . "-operator" "operator") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "orderlymq.metadata" (list . "-operator" "operator") | nindent 2 }}
rules:
  # The election. A create cannot be limited by name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}-operator], verbs: [get, patch]}
  # Events about a shard go on its StatefulSet.
  - {apiGroups: [apps], resources: [statefulsets], verbs: [get]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "orderlymq.metadata" (list . "-operator" "operator") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-operator}
subjects: {{ toJson $subjects }}
{{- $role := printf "orderlymq:%s:%s" .Release.Namespace $name }}
{{- range .Values.watchNamespaces | default (list .Release.Namespace) }}
{{- $kind := ternary "ClusterRole" "Role" (eq . "*") }}
{{- $metadata := dict "name" $role "labels" (include "orderlymq.labels" (list $ "operator") | fromYaml) }}
{{- if ne . "*" }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  # The patch is for the finalizer.
  - {apiGroups: [orderlymq.io], resources: [topics, consumergroups], verbs: [list, watch, patch]}
  - {apiGroups: [orderlymq.io], resources: [topics/status, consumergroups/status], verbs: [update]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $role }}}
subjects: {{ toJson $subjects }}
{{- end }}
