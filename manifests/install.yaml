# Generated from the chart by `UPDATE=1 tests/run kube -- -k plain_install`. See docs/kubernetes.md.
---
# Source: orderlymq/templates/networkpolicy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: "orderlymq"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: broker
spec:
  podSelector: {matchLabels: {"orderlymq.io/release":"orderlymq"}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9877}]
      from: [{podSelector: {matchLabels: {"app.kubernetes.io/component":"broker","orderlymq.io/release":"orderlymq"}}}]
    - ports: [{port: 9876}, {port: 8081}, {port: 8080}]
    - ports: [{port: 9090}]

---
# Source: orderlymq/templates/brokers.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: "orderlymq-0"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: broker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {"app.kubernetes.io/component":"broker","orderlymq.io/release":"orderlymq","orderlymq.io/shard":"0"}

---
# Source: orderlymq/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "orderlymq-operator"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: operator
---
# Source: orderlymq/templates/brokers.yaml
# Only a shard's founding reads this. It is kept out of the pods' template so that resizing restarts none of them.
apiVersion: v1
kind: ConfigMap
metadata:
  name: "orderlymq-founding"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: broker
data:
  replicas: "3"
---
# Source: orderlymq/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "orderlymq-operator"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: operator
rules:
  # The election. A create cannot be limited by name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [orderlymq-operator], verbs: [get, patch]}
  # Events about a shard go on its StatefulSet.
  - {apiGroups: [apps], resources: [statefulsets], verbs: [get]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
---
# Source: orderlymq/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: orderlymq
    app.kubernetes.io/name: orderlymq
    orderlymq.io/release: orderlymq
  name: orderlymq:orderlymq:orderlymq
  namespace: orderlymq
rules:
  # The patch is for the finalizer.
  - {apiGroups: [orderlymq.io], resources: [topics, consumergroups], verbs: [list, watch, patch]}
  - {apiGroups: [orderlymq.io], resources: [topics/status, consumergroups/status], verbs: [update]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
---
# Source: orderlymq/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "orderlymq-operator"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: orderlymq-operator}
subjects: [{"kind":"ServiceAccount","name":"orderlymq-operator","namespace":"orderlymq"}]
---
# Source: orderlymq/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: orderlymq
    app.kubernetes.io/name: orderlymq
    orderlymq.io/release: orderlymq
  name: orderlymq:orderlymq:orderlymq
  namespace: orderlymq
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "orderlymq:orderlymq:orderlymq"}
subjects: [{"kind":"ServiceAccount","name":"orderlymq-operator","namespace":"orderlymq"}]

---
# Source: orderlymq/templates/services.yaml
# Where clients begin. Shard 0 tells them of the others.
apiVersion: v1
kind: Service
metadata:
  name: "orderlymq"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: broker
spec:
  selector:
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: broker
    orderlymq.io/shard: "0"
  ports:
    - {name: remoting, port: 9876}
    - {name: grpc, port: 8081}
    - {name: http, port: 8080}
---
# Source: orderlymq/templates/services.yaml
# Gives each broker pod a name, by which replicas find each other before any is ready.
apiVersion: v1
kind: Service
metadata:
  name: "orderlymq-brokers"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: broker
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: broker
  ports:
    - {name: peers, port: 9877}
    - {name: remoting, port: 9876}
---
# Source: orderlymq/templates/services.yaml
# The shard's stable address. Any ready replica relays to the leader.
apiVersion: v1
kind: Service
metadata:
  name: "orderlymq-0"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: broker
    orderlymq.io/shard: "0"
  annotations:
    orderlymq.io/advertised: orderlymq-0.orderlymq.svc:9876
spec:
  type: ClusterIP
  selector:
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: broker
    orderlymq.io/shard: "0"
  ports:
    - {name: remoting, port: 9876}
    - {name: grpc, port: 8081}
    - {name: http, port: 8080}

---
# Source: orderlymq/templates/operator.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "orderlymq-operator"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: operator
spec:
  replicas: 1
  selector:
    matchLabels:
      orderlymq.io/release: "orderlymq"
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: orderlymq
        app.kubernetes.io/instance: "orderlymq"
        orderlymq.io/release: "orderlymq"
        app.kubernetes.io/component: operator
    spec:
      serviceAccountName: orderlymq-operator
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      volumes:
        - name: authority
          secret: {secretName: orderlymq-tls, items: [{key: ca.crt, path: ca.crt}]}
      containers:
        - name: orderly
          volumeMounts: [{name: authority, mountPath: /etc/orderlymq, readOnly: true}]
          image: "orderlymq:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {"limits":{"memory":"256Mi"},"requests":{"cpu":"10m","memory":"64Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          env:
            - {name: ORDERLY_LOG, value: "warn,orderlymq=info,openraft=off"}
            - {name: ORDERLY_LOG_FORMAT, value: json}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: ORDERLY_SERVER, value: "orderlymq.orderlymq.svc:9876"}
            - {name: ORDERLY_TLS_CA, value: /etc/orderlymq/ca.crt}
            - {name: ORDERLY_TLS_NAME, value: "orderlymq.orderlymq.svc"}
            - name: ORDERLY_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: orderlymq-auth, key: adminAccessKey}}
            - name: ORDERLY_SECRET_KEY
              valueFrom: {secretKeyRef: {name: orderlymq-auth, key: adminSecretKey}}
          args:
            - operator
            - --release=orderlymq
            - --shard=orderlymq-0.orderlymq.svc:9876
            - --watch=orderlymq
          ports: [{name: metrics, containerPort: 9090}]
          readinessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 20, timeoutSeconds: 10}

---
# Source: orderlymq/templates/brokers.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: "orderlymq-0"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: broker
    orderlymq.io/shard: "0"
  # How `kubectl orderly` and the next upgrade's hook get in.
  annotations:
    orderlymq.io/tls-secret: orderlymq-tls
    orderlymq.io/tls-name: "orderlymq.orderlymq.svc"
    orderlymq.io/auth-secret: orderlymq-auth
spec:
  replicas: 3
  serviceName: orderlymq-brokers
  # No replica is ready without a majority, so none can wait for another.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {"app.kubernetes.io/component":"broker","orderlymq.io/release":"orderlymq","orderlymq.io/shard":"0"}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: orderlymq
        app.kubernetes.io/instance: "orderlymq"
        orderlymq.io/release: "orderlymq"
        app.kubernetes.io/component: broker
        orderlymq.io/shard: "0"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution: [{weight: 100, podAffinityTerm: {"labelSelector":{"matchLabels":{"app.kubernetes.io/component":"broker","orderlymq.io/release":"orderlymq","orderlymq.io/shard":"0"}},"topologyKey":"kubernetes.io/hostname"}}]
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {"app.kubernetes.io/component":"broker","orderlymq.io/release":"orderlymq","orderlymq.io/shard":"0"}}
      containers:
        - name: broker
          image: "orderlymq:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {"limits":{"memory":"1Gi"},"requests":{"cpu":"100m","memory":"256Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          env:
            - {name: ORDERLY_LOG, value: "warn,orderlymq=info,openraft=off"}
            - {name: ORDERLY_LOG_FORMAT, value: json}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: ORDINAL, valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}}
            - {name: REPLICAS, valueFrom: {configMapKeyRef: {name: orderlymq-founding, key: replicas}}}
            - {name: ORDERLY_FEATURE_LEVEL_DELAY, value: "20m"}
          args:
            - broker
            - --managed
            - --data=/var/lib/orderlymq/data
            - --listen=0.0.0.0
            - --flush=Sync
            - --shard=0
            - --name=$(POD_NAME)
            - --ordinal=$(ORDINAL)
            - --replicas=$(REPLICAS)
            - --peers=orderlymq-0-{}.orderlymq-brokers.orderlymq.svc
            - --peer-tls-dir=/etc/orderlymq/peer-tls
            - --tls-dir=/etc/orderlymq/tls
            - --users=/etc/orderlymq/auth/users.yaml
          ports:
            - {name: remoting, containerPort: 9876}
            - {name: grpc, containerPort: 8081}
            - {name: http, containerPort: 8080}
            - {name: peers, containerPort: 9877}
            - {name: metrics, containerPort: 9090}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 1, timeoutSeconds: 3, failureThreshold: 4}
          volumeMounts:
            - {name: data, mountPath: /var/lib/orderlymq}
            - {name: peer-tls, mountPath: /etc/orderlymq/peer-tls, readOnly: true}
            - {name: tls, mountPath: /etc/orderlymq/tls, readOnly: true}
            - {name: auth, mountPath: /etc/orderlymq/auth, readOnly: true}
      volumes:
        - {name: peer-tls, secret: {secretName: orderlymq-peer-tls}}
        - {name: tls, secret: {secretName: orderlymq-tls}}
        - {name: auth, secret: {secretName: orderlymq-auth}}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
---
# Source: orderlymq/templates/prepare.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "orderlymq-prepare"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: prepare
  annotations:
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
---
# Source: orderlymq/templates/prepare.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "orderlymq-prepare"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: prepare
  annotations:
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
rules:
  - {apiGroups: [apps], resources: [statefulsets], verbs: [list]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [orderlymq-tls], verbs: [update]}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames:
      - orderlymq-auth
      - orderlymq-tls
      - orderlymq-ca
      - orderlymq-peer-tls
    verbs: [get]
---
# Source: orderlymq/templates/prepare.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "orderlymq-prepare"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: prepare
  annotations:
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: orderlymq-prepare}
subjects: [{"kind":"ServiceAccount","name":"orderlymq-prepare","namespace":"orderlymq"}]
---
# Source: orderlymq/templates/prepare.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: "orderlymq-prepare"
  namespace: "orderlymq"
  labels:
    app.kubernetes.io/name: orderlymq
    app.kubernetes.io/instance: "orderlymq"
    orderlymq.io/release: "orderlymq"
    app.kubernetes.io/component: prepare
  annotations:
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels:
        app.kubernetes.io/name: orderlymq
        app.kubernetes.io/instance: "orderlymq"
        orderlymq.io/release: "orderlymq"
        app.kubernetes.io/component: prepare
    spec:
      restartPolicy: Never
      serviceAccountName: orderlymq-prepare
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: prepare
          image: "orderlymq:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {"limits":{"memory":"256Mi"},"requests":{"cpu":"10m","memory":"64Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          env:
            - {name: ORDERLY_LOG, value: "warn,orderlymq=info,openraft=off"}
            - {name: ORDERLY_LOG_FORMAT, value: json}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          args:
            - prepare
            - --release=orderlymq
            - --shard=orderlymq-0.orderlymq.svc:9876
            - --replicas=3
            - --users
            - --certificate-name=orderlymq.orderlymq.svc
            - --certificate-name=*.orderlymq-brokers.orderlymq.svc
            - --certificate-name=orderlymq
            - --certificate-name=orderlymq.orderlymq
            - --certificate-name=orderlymq.orderlymq.svc.cluster.local
            - --certificate-name=orderlymq-0
            - --certificate-name=orderlymq-0.orderlymq
            - --certificate-name=orderlymq-0.orderlymq.svc
            - --certificate-name=orderlymq-0.orderlymq.svc.cluster.local

