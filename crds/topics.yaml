# Generated from src/resources by `UPDATE=1 cargo test --lib resources`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: topics.orderlymq.io
spec:
  group: orderlymq.io
  names:
    categories:
    - orderlymq
    kind: Topic
    plural: topics
    shortNames:
    - omqt
    singular: topic
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .spec.queues
      name: Queues
      type: integer
    - jsonPath: .status.messages
      name: Messages
      type: integer
    - jsonPath: .spec.retention
      name: Retention
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A set of ordered queues. Messages with the same key keep their order.
        properties:
          spec:
            description: The topic's settings.
            properties:
              balance:
                description: Whether slots move by themselves when one queue keeps getting far more sends than the others. It needs slots.
                type: boolean
              deletionPolicy:
                default: Retain
                description: What deleting this resource does. Retain keeps the topic and its messages for a new resource to adopt; Delete destroys them.
                enum:
                - Retain
                - Delete
                type: string
              ignoreGroups:
                description: Up to 64 groups, by the names that clients use, that a move of slots does not wait for. Stock consumers that broadcast or pull then lose their order across the move.
                items:
                  maxLength: 120
                  type: string
                maxItems: 64
                type: array
              keyHash:
                default: JavaString
                description: How a key chooses its slot or queue. JavaString and JavaLong agree with the Java client's hash selector, Fnv1a with the Go client's, and Md5 spreads most evenly. It cannot be changed.
                enum:
                - JavaString
                - JavaLong
                - Fnv1a
                - Md5
                type: string
                x-kubernetes-validations:
                - message: cannot be changed, because keys would move to other queues and lose their order; create a new Topic and move producers to it once this one is consumed
                  rule: self == oldSelf
              queues:
                description: The number of queues, from 1 to 1024. It can be changed only if the topic has slots.
                format: int32
                type: integer
                x-kubernetes-validations:
                - message: must be between 1 and 1024
                  rule: self >= 1 && self <= 1024
              quota:
                description: The most that the topic may store. By default only the disk limits it.
                nullable: true
                properties:
                  size:
                    description: A size such as 20Gi, counted once however many replicas there are.
                    maxLength: 40
                    type: string
                    x-kubernetes-validations:
                    - message: must be a size such as 500Mi or 20Gi
                      rule: self.matches('^[1-9][0-9]{0,6}(k|Ki|[MGT]i?)$')
                  whenFull:
                    default: Refuse
                    description: Refuse turns this topic's sends away. DropOldest deletes its oldest messages, even unconsumed ones.
                    enum:
                    - Refuse
                    - DropOldest
                    type: string
                required:
                - size
                type: object
              retention:
                default: 72h
                description: How long a message stays after it was stored. It stays longer while any group has yet to consume it.
                maxLength: 40
                type: string
                x-kubernetes-validations:
                - message: must be a duration in whole ms, s, m, h or d, such as 90s or 1h30m
                  rule: self.matches('^([0-9]{1,6}(ms|s|m|h|d))+$')
              shards:
                default: 1
                description: How many shards the queues are spread over. It cannot be changed.
                format: int32
                type: integer
                x-kubernetes-validations:
                - message: must be between 1 and 256
                  rule: self >= 1 && self <= 256
                - message: cannot be changed, because keys would move to other queues and lose their order; create a new Topic and move producers to it once this one is consumed
                  rule: self == oldSelf
              slots:
                description: What producers hash over, from queues to 1024, such as 256. Each slot goes to one queue, and can move to another with its order kept. Leave it out for one order over all messages in one queue. Once set, it cannot be changed.
                format: int32
                nullable: true
                type: integer
                x-kubernetes-validations:
                - message: must be between 1 and 1024
                  rule: self >= 1 && self <= 1024
              topicName:
                description: The name that clients use, which may hold capitals and `_`. By default the resource's name. It cannot be changed.
                maxLength: 127
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: use letters, digits or _-.%| and begin with neither % nor .
                  rule: self.matches('^[A-Za-z0-9_|-][A-Za-z0-9_|.%-]*$')
            required:
            - queues
            type: object
            x-kubernetes-validations:
            - message: shards cannot be more than queues
              rule: self.shards <= self.queues
            - message: queues cannot be more than slots
              rule: '!has(self.slots) || self.queues <= self.slots'
            - message: balance needs slots; set those too
              rule: has(self.slots) || !has(self.balance) || !self.balance
            - message: queues cannot be changed in a Topic without slots, because keys would move to other queues and lose their order; first set slots to a multiple of queues
              rule: has(self.slots) || has(oldSelf.slots) || self.queues == oldSelf.queues
            - message: slots cannot be changed or removed, because producers hash over them; keep them, and change queues instead
              rule: '!has(oldSelf.slots) || (has(self.slots) && self.slots == oldSelf.slots)'
            - message: slots that are added to a Topic must be a multiple of its present queues, and on several shards the same number, so that every key stays in its queue
              rule: 'has(oldSelf.slots) || !has(self.slots) || (self.shards == 1 ? self.slots % oldSelf.queues == 0 : self.slots == oldSelf.queues)'
          status:
            default:
              observedGeneration: -1
            description: The topic as the brokers report it. Figures are left out while one of its shards is unreachable.
            nullable: true
            properties:
              bytes:
                description: Their size on one replica.
                format: int64
                nullable: true
                type: integer
              change:
                description: How far a change of queues or a move of slots has got. Left out when none is under way.
                nullable: true
                properties:
                  group:
                    description: The group that it waits for, if any.
                    nullable: true
                    type: string
                  messagesLeft:
                    description: While Draining, how many of those messages that group has left.
                    format: int64
                    nullable: true
                    type: integer
                  phase:
                    description: Waiting until the slots can move, or Draining while a group works off the messages from before the move.
                    type: string
                required:
                - phase
                type: object
              conditions:
                description: Ready comes first. Each message names the remedy.
                items:
                  description: Condition contains details for one aspect of the current state of this API Resource.
                  properties:
                    lastTransitionTime:
                      description: lastTransitionTime is the last time the condition transitioned from one status to another. This should be when the underlying condition changed.  If that is not known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: message is a human readable message indicating details about the transition. This may be an empty string.
                      type: string
                    observedGeneration:
                      description: observedGeneration represents the .metadata.generation that the condition was set based upon. For instance, if .metadata.generation is currently 12, but the .status.conditions[x].observedGeneration is 9, the condition is out of date with respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: reason contains a programmatic identifier indicating the reason for the condition's last transition. Producers of specific condition types may define expected values and meanings for this field, and whether the values are considered a guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              createdTime:
                description: When the brokers created it. An adopted topic or group is older than its resource.
                format: date-time
                nullable: true
                type: string
              dropped:
                description: Messages that the quota has dropped.
                format: int64
                nullable: true
                type: integer
              hotKeys:
                description: Up to 5 keys that each made up a twentieth or more of recent sends, busiest first.
                items:
                  properties:
                    key:
                      description: The key, shortened, with control characters escaped.
                      type: string
                    percent:
                      description: Its estimated share of the topic's sends in the last 10 to 20 seconds.
                      format: int32
                      type: integer
                    queue:
                      description: The queue that it goes to.
                      format: int32
                      type: integer
                  required:
                  - key
                  - percent
                  - queue
                  type: object
                type: array
              hotQueues:
                description: Up to 5 queues that lately got more than twice the average of the others, busiest first.
                items:
                  properties:
                    percent:
                      description: Its share of the topic's sends in the last 10 to 20 seconds.
                      format: int32
                      type: integer
                    queue:
                      description: The queue's number.
                      format: int32
                      type: integer
                  required:
                  - percent
                  - queue
                  type: object
                type: array
              messages:
                description: Messages stored now.
                format: int64
                nullable: true
                type: integer
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                nullable: true
                type: integer
              placement:
                description: Where the queues are. Shards number the slots in turn, and each counts its queues from its first slot. Without slots, they number the queues in turn.
                items:
                  properties:
                    featureLevel:
                      description: The shard's feature level. A version that does not support it cannot be installed.
                      format: int64
                      nullable: true
                      type: integer
                    leader:
                      description: The pod that leads the shard. Left out while the shard is unreachable.
                      nullable: true
                      type: string
                    queues:
                      description: How many of the topic's queues it holds.
                      format: int32
                      type: integer
                    replicasInSync:
                      description: Replicas in sync out of those wanted, such as 3/3.
                      nullable: true
                      type: string
                    shard:
                      description: The shard's number.
                      format: int32
                      type: integer
                    slots:
                      description: How many of the topic's slots it holds, if the topic has slots.
                      format: int32
                      nullable: true
                      type: integer
                    zone:
                      description: The shard's zone, if it names one.
                      nullable: true
                      type: string
                  required:
                  - queues
                  - shard
                  type: object
                type: array
              queues:
                description: The number of queues that sends go to now.
                format: int32
                nullable: true
                type: integer
              release:
                description: The release that serves this resource, as NAME.NAMESPACE.
                nullable: true
                type: string
              retainedBy:
                description: Up to 16 groups that hold back messages older than the retention.
                items:
                  type: string
                type: array
              splitKeys:
                description: Up to 5 keys that producers lately sent to two queues or slots, so that their order is not kept.
                items:
                  properties:
                    key:
                      description: The key, shortened, with control characters escaped.
                      type: string
                    queues:
                      description: The queues that it was sent to, or the slots if the topic has those.
                      items:
                        format: int32
                        type: integer
                      type: array
                  required:
                  - key
                  - queues
                  type: object
                type: array
            type: object
        required:
        - spec
        title: Topic
        type: object
        x-kubernetes-validations:
        - message: spec.topicName cannot be changed; create another resource for the new name
          rule: '(has(self.spec.topicName) ? self.spec.topicName : self.metadata.name) == (has(oldSelf.spec.topicName) ? oldSelf.spec.topicName : oldSelf.metadata.name)'
        - message: a name of more than 127 characters needs a shorter spec.topicName
          rule: has(self.spec.topicName) || size(self.metadata.name) <= 127
    served: true
    storage: true
    subresources:
      status: {}
