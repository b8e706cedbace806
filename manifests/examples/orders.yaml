# Create, pay and ship stay in order for each order id, which producers give as the key.
apiVersion: orderlymq.io/v1alpha1
kind: Topic
metadata:
  name: orders
spec:
  queues: 8
---
apiVersion: orderlymq.io/v1alpha1
kind: ConsumerGroup
metadata:
  name: billing
spec:
  topics: [orders]
