# Create, pay and ship stay in order for each order id, which producers give as the key.
apiVersion: orderlymq.io/v1alpha1
kind: Topic
metadata:
  name: orders
spec:
  slots: 256 # what producers hash over; fixed
  queues: 8 # how many a group handles at once; can be changed while they run
---
apiVersion: orderlymq.io/v1alpha1
kind: ConsumerGroup
metadata:
  name: billing
spec:
  topics: [orders]
