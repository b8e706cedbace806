# `helm test`: the brokers answer through their Services, over TLS, to the administrator's credentials.
apiVersion: v1
kind: Pod
metadata:
  {{- include "orderlymq.metadata" (list . "-test" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "orderlymq.adminPod" . | nindent 2 }}
      args: [get]
