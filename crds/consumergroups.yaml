# Generated from src/resources by `UPDATE=1 cargo test --lib resources`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: consumergroups.orderlymq.io
spec:
  group: orderlymq.io
  names:
    categories:
    - orderlymq
    kind: ConsumerGroup
    plural: consumergroups
    shortNames:
    - omqg
    singular: consumergroup
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .spec.ordering
      name: Ordering
      type: string
    - jsonPath: .status.members
      name: Members
      type: integer
    - jsonPath: .status.lag
      name: Lag
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Blocked")].status
      name: Blocked
      type: string
    - jsonPath: .status.deadLetters
      name: Dead
      type: integer
    - jsonPath: .status.holders
      name: Holders
      type: string
    - jsonPath: .status.oldestUnconsumedTime
      name: Oldest
      priority: 1
      type: date
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Consumers that share the work of some topics, and their progress.
        properties:
          spec:
            description: The group's settings.
            properties:
              assignment:
                default: Sticky
                description: How queues are shared among Rust clients. Sticky moves as few as it can, Average gives each member a run of each topic, and Circle deals them in turn.
                enum:
                - Sticky
                - Average
                - Circle
                type: string
              deletionPolicy:
                default: Retain
                description: What deleting this resource does. Retain keeps the group's progress and dead letters for a new resource to adopt; Delete destroys them.
                enum:
                - Retain
                - Delete
                type: string
              groupName:
                description: The name that clients use, which may hold capitals and `_`. By default the resource's name. It cannot be changed.
                maxLength: 120
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: use letters, digits or _-.%| and begin with neither % nor .
                  rule: self.matches('^[A-Za-z0-9_|-][A-Za-z0-9_|.%-]*$')
              handlerTimeout:
                description: A handler that runs for longer fails its attempt. By default a handler may run for as long as its member lives.
                maxLength: 40
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be a duration between 1ms and 24h, in whole ms, s, m or h
                  rule: self.matches('^([0-9]{1,6}(ms|s|m|h))+$') && duration(self) >= duration('1ms') && duration(self) <= duration('24h')
              leaseDuration:
                default: 5s
                description: How long a silent member keeps what it holds, from 1s to 10m. Stock Remoting clients get the longer time that they assume.
                maxLength: 40
                type: string
                x-kubernetes-validations:
                - message: must be a duration between 1s and 10m, in whole ms, s, m or h
                  rule: self.matches('^([0-9]{1,6}(ms|s|m|h))+$') && duration(self) >= duration('1s') && duration(self) <= duration('10m')
              messageModel:
                default: Clustering
                description: Clustering shares the messages among the members. Broadcasting gives every member every message.
                enum:
                - Clustering
                - Broadcasting
                type: string
              ordering:
                default: Queue
                description: The unit of order. Queue handles one message of a queue at a time, Key one message of a key, and None keeps no order. A change waits until it is safe.
                enum:
                - Queue
                - Key
                - None
                type: string
              paused:
                default: false
                description: While true, the group is given no further messages.
                type: boolean
              retry:
                default:
                  initialBackoff: 1s
                  maxBackoff: 1m
                  maxRetries: 16
                  onExhausted: ParkKey
                description: What happens when a handler fails. Stock Remoting consumers follow only onExhausted, and retry by their own settings.
                properties:
                  initialBackoff:
                    default: 1s
                    description: The wait before the first retry. Each further wait is twice as long.
                    maxLength: 40
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration between 0s and 24h, in whole ms, s, m or h
                      rule: self.matches('^([0-9]{1,6}(ms|s|m|h))+$') && duration(self) >= duration('0s') && duration(self) <= duration('24h')
                  maxBackoff:
                    default: 1m
                    description: The longest wait between two attempts.
                    maxLength: 40
                    type: string
                    x-kubernetes-validations:
                    - message: must be a duration between 0s and 24h, in whole ms, s, m or h
                      rule: self.matches('^([0-9]{1,6}(ms|s|m|h))+$') && duration(self) >= duration('0s') && duration(self) <= duration('24h')
                  maxRetries:
                    default: 16
                    description: Attempts after the first.
                    format: int32
                    type: integer
                    x-kubernetes-validations:
                    - message: must be between 0 and 2147483647
                      rule: self >= 0 && self <= 2147483647
                  onExhausted:
                    default: ParkKey
                    description: What follows the last attempt. ParkKey dead-letters the message and holds back the rest of its key, DeadLetter lets the rest go on, and Block skips nothing.
                    enum:
                    - ParkKey
                    - DeadLetter
                    - Block
                    type: string
                type: object
                x-kubernetes-validations:
                - message: initialBackoff cannot be longer than maxBackoff
                  rule: '!self.initialBackoff.matches(''^([0-9]{1,6}(ms|s|m|h))+$'') || !self.maxBackoff.matches(''^([0-9]{1,6}(ms|s|m|h))+$'') || duration(self.initialBackoff) <= duration(self.maxBackoff)'
              startFrom:
                description: 'Where the group begins in a topic that is new to it: Earliest, Latest or a time such as 2026-01-31T09:00:00+08:00, which is UTC if it has no offset. Left out, it begins at the earliest, unless a stock Remoting client asks for a time, or for the last offset of a topic that is no longer young.'
                maxLength: 80
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: must be Earliest, Latest or a time such as 2026-01-31T09:00:00Z or 2026-01-31T17:00:00+08:00
                  rule: self in ['Earliest', 'Latest'] || (self.matches('^[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.,][0-9]{1,9})?)?( UTC| GMT|([Zz]|[+-]([01][0-9]|2[0-3])(:?[0-5][0-9])?)(\\[[A-Za-z0-9_/:+-]+\\])?| [+-]([01][0-9]|2[0-3])(:?[0-5][0-9])?( ([A-Za-z]+|[+-][0-9]{2,4})( m=[+-][0-9.]+)?)?)?$') && timestamp(self.substring(0, 10) + 'T00:00:00Z') >= timestamp('1970-01-01T00:00:00Z'))
              topics:
                description: The topics that the group consumes, by the names that clients use. They need not exist yet.
                items:
                  maxLength: 127
                  minLength: 1
                  type: string
                maxItems: 1024
                type: array
                x-kubernetes-validations:
                - message: must name at least one topic
                  rule: size(self) > 0
            required:
            - topics
            type: object
          status:
            default:
              observedGeneration: -1
            description: The group as the brokers report it. Figures are left out while a shard of its topics is unreachable.
            nullable: true
            properties:
              assignments:
                description: Up to 32 queues with their holders, most lag first.
                items:
                  properties:
                    lag:
                      description: The queue's messages that are not settled yet.
                      format: int64
                      type: integer
                    leaseToken:
                      description: The fencing token of that lease.
                      format: int64
                      nullable: true
                      type: integer
                    member:
                      description: The member that leases the queue. Left out if none does, as under Key ordering.
                      nullable: true
                      type: string
                    queue:
                      description: The queue's number.
                      format: int32
                      type: integer
                    topic:
                      description: The queue's topic.
                      type: string
                  required:
                  - lag
                  - queue
                  - topic
                  type: object
                type: array
              blocked:
                description: Up to 8 messages that hold up their key or queue, oldest first.
                items:
                  properties:
                    attempts:
                      description: Failed attempts that the broker knows of. A stock Remoting consumer reports none.
                      format: int64
                      type: integer
                    key:
                      description: Its key, shortened, with control characters escaped.
                      nullable: true
                      type: string
                    lastError:
                      description: What the handler last said.
                      nullable: true
                      type: string
                    member:
                      description: The member that holds it.
                      nullable: true
                      type: string
                    messageId:
                      description: The id that its producer gave it.
                      nullable: true
                      type: string
                    offset:
                      description: The message's offset in the queue.
                      format: int64
                      type: integer
                    queue:
                      description: The message's queue.
                      format: int32
                      type: integer
                    reason:
                      description: Retrying, Stalled (its holder reports nothing), Exhausted (out of attempts) or Parked (dead-lettered, with its key held back).
                      type: string
                    since:
                      description: When it got stuck.
                      format: date-time
                      type: string
                    slot:
                      description: The slot that stands in for its key, if it has none and its topic has slots.
                      format: int32
                      nullable: true
                      type: integer
                    topic:
                      description: The message's topic.
                      type: string
                  required:
                  - attempts
                  - offset
                  - queue
                  - reason
                  - since
                  - topic
                  type: object
                type: array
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
              deadLetters:
                description: Dead letters that are neither redriven nor discarded.
                format: int64
                nullable: true
                type: integer
              expiredLeases:
                description: Leases that have run out since the group was made, because their holders died or froze.
                format: int64
                nullable: true
                type: integer
              holders:
                description: The members that hold most queues, each with how many, in one line.
                nullable: true
                type: string
              idleMembers:
                description: 'Members that have nothing to do: they hold no queue, and have lately been given no key.'
                format: int64
                nullable: true
                type: integer
              lag:
                description: Messages that are not settled yet.
                format: int64
                nullable: true
                type: integer
              members:
                description: Consumers in the group now.
                format: int64
                nullable: true
                type: integer
              moreAssignments:
                description: How many queues are not listed in assignments.
                format: int64
                nullable: true
                type: integer
              moreBlocked:
                description: At least this many more are not listed in blocked.
                format: int64
                nullable: true
                type: integer
              observedGeneration:
                description: The generation of the spec that this status is about.
                format: int64
                nullable: true
                type: integer
              oldestUnconsumedTime:
                description: When the oldest of them was stored.
                format: date-time
                nullable: true
                type: string
              parkedKeys:
                description: Keys whose messages wait behind a dead letter.
                format: int64
                nullable: true
                type: integer
              release:
                description: The release that serves this resource, as NAME.NAMESPACE.
                nullable: true
                type: string
              retrying:
                description: Messages that wait for a retry.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: ConsumerGroup
        type: object
        x-kubernetes-validations:
        - message: spec.groupName cannot be changed; create another resource for the new name
          rule: '(has(self.spec.groupName) ? self.spec.groupName : self.metadata.name) == (has(oldSelf.spec.groupName) ? oldSelf.spec.groupName : oldSelf.metadata.name)'
        - message: a name of more than 120 characters needs a shorter spec.groupName
          rule: has(self.spec.groupName) || size(self.metadata.name) <= 120
    served: true
    storage: true
    subresources:
      status: {}
