# One queue gives one order over all messages, and Block never skips one.
apiVersion: orderlymq.io/v1alpha1
kind: Topic
metadata:
  name: ledger
spec:
  topicName: Ledger_V1
  queues: 1
  retention: 30d
  quota:
    size: 10Gi
---
apiVersion: orderlymq.io/v1alpha1
kind: ConsumerGroup
metadata:
  name: audit
spec:
  topics: [Ledger_V1]
  retry:
    onExhausted: Block
