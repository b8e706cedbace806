# The name of the Service and the prefix of every other object. By default the release's name.
fullnameOverride: ""

image:
  # Build the image from the Dockerfile and push it to a registry of your own.
  repository: orderlymq
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Namespaces whose Topics and ConsumerGroups this release serves: by default its own, or ["*"] for all.
watchNamespaces: []

crds:
  # Create and update the CRDs, which needs cluster-wide rights. They stay after an uninstall.
  install: true

broker:
  # Each shard is one replicated log. This can grow; a shard that holds queues cannot be removed.
  shards: 1
  # Pods in each shard: 1, 3, 5 or 7.
  replicas: 3
  # Sync answers a send once it is on disk. Async can lose acknowledged messages, and needs replicas: 1.
  flush: Sync
  # Holds the feature level at this one, so that you can go back to a version that supports no more. 0 holds nothing.
  featureLevel: 0
  # After an upgrade, the level rises once every pod of a shard has run for this long. Keep it above Helm's --timeout,
  # so that an upgrade that fails can still be rolled back.
  featureLevelDelay: 20m
  # A zone for each shard, in order, or "" for none. Its pods then run only on nodes of that zone.
  zones: []
  # Leave a pod Pending rather than put two replicas of a shard on one node.
  requireSeparateNodes: false
  storage:
    size: 20Gi
    # By default the cluster's default class.
    className: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    # The page cache counts against this limit, so more of it speeds up reading a backlog.
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  # Replaces the chart's own anti-affinity.
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}

operator:
  # One works, and any others stand by. Messages flow with none.
  replicas: 1
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 256Mi}
  # These also apply to the hook and test pods.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}

# Set the three ids to null where the platform assigns ids, as OpenShift does.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}

auth:
  # Clients must have credentials. Without them, whoever reaches the Service can read and delete everything.
  enabled: true
  # A Secret with users.yaml, and an administrator of it in adminAccessKey and adminSecretKey.
  # By default NAME-auth is generated in the cluster.
  existingSecret: ""

tls:
  # The client ports always offer TLS. This makes them refuse plain text.
  required: false
  # A Secret with tls.crt, tls.key and ca.crt. By default NAME-tls is generated in the cluster.
  existingSecret: ""
  # A name in that certificate, which the operator checks. By default NAME.NAMESPACE.svc.
  serverName: ""

# For clients outside the cluster.
external:
  # The type of each shard's Service: ClusterIP, NodePort or LoadBalancer.
  type: ClusterIP
  annotations: {}
  # HOST:PORT of each shard's Remoting port, in order. All clients are then sent there, also those inside.
  addresses: []
  # With NodePort, each shard's node port for Remoting.
  nodePorts: []

networkPolicy:
  # Closes the replication port to all but the release's brokers.
  enabled: true
  # NetworkPolicy peers that may use the client ports, and the metrics ports. Empty means any.
  clients: []
  monitoring: []

monitoring:
  # These two need the Prometheus Operator's CRDs.
  podMonitor: false
  alerts: false
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard: false
  # Labels by which your Prometheus selects the PodMonitor and the rules.
  labels: {}

log:
  # A level, or a list such as "warn,orderlymq::broker=debug".
  filter: warn,orderlymq=info,openraft=off
  # json or plain.
  format: json

clusterDomain: cluster.local
