# Any number of handlers share the queues of `orders`, and an order that keeps failing holds up no other.
apiVersion: orderlymq.io/v1alpha1
kind: ConsumerGroup
metadata:
  name: shipping
spec:
  topics: [orders]
  ordering: Key
  handlerTimeout: 30s
  retry:
    maxRetries: 5
    initialBackoff: 500ms
    maxBackoff: 30s
    onExhausted: ParkKey
