# Written by scripts/crds from dispatcher/model. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: dispatchpolicies.headroom.internal
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: headroom.internal
  scope: Namespaced
  names:
    kind: DispatchPolicy
    plural: dispatchpolicies
    categories:
    - headroom
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Service
      type: string
      jsonPath: .spec.service
    - name: Algorithm
      type: string
      jsonPath: .spec.algorithm
    - name: Accepted
      type: string
      jsonPath: .status.conditions[?(@.type=="Accepted")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Accepted")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: How the sessions of a Service are placed.
        required:
        - spec
        properties:
          spec:
            type: object
            description: How the sessions of a Service are placed.
            required:
            - service
            properties:
              algorithm:
                type: string
                enum:
                - Balance
                - Squeeze
                - RoundRobin
                - LeastSessions
                - Hash
                - Random
                description: 'Default: Balance.'
              devices:
                type: array
                description: In order of preference.
                items:
                  type: string
                  enum:
                  - gpu
                  - vpu
                  - cpu
              limits:
                type: object
                description: The fraction of each resource past which a backend is full.
                properties:
                  cpu:
                    type: number
                    minimum: 0
                    maximum: 1
                    description: 'Default: 0.85.'
                  memory:
                    type: number
                    minimum: 0
                    maximum: 1
                    description: 'Default: 0.9.'
                  gpu:
                    type: number
                    minimum: 0
                    maximum: 1
                    description: 'Default: 0.9.'
                  gpuMemory:
                    type: number
                    minimum: 0
                    maximum: 1
                    description: 'Default: 0.9.'
                  encoder:
                    type: number
                    minimum: 0
                    maximum: 1
                    description: 'Default: 0.9.'
                  decoder:
                    type: number
                    minimum: 0
                    maximum: 1
                    description: 'Default: 0.9.'
                  vpu:
                    type: number
                    minimum: 0
                    maximum: 1
                    description: 'Default: 0.9.'
              target:
                type: object
                description: An application metric. A backend that misses it is full.
                required:
                - metric
                properties:
                  metric:
                    type: string
                    pattern: ^[A-Za-z0-9][A-Za-z0-9._:-]*$
                    maxLength: 253
                  atLeast:
                    type: number
                  atMost:
                    type: number
              load:
                type: object
                description: For the backends that name no source of their own.
                properties:
                  orca:
                    type: object
                    description: Open Request Cost Aggregation, as gRPC and Envoy define it.
                    required:
                    - port
                    properties:
                      port:
                        type: integer
                        description: A port on the backend's own address.
                        minimum: 1
                        maximum: 65535
                      interval:
                        description: 'The time between readings, from 100ms to 1m. Default: 1.'
                        pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h|d))+$
                        minimum: 0
                        x-kubernetes-int-or-string: true
                      path:
                        type: string
                        description: Read the `endpoint-load-metrics` header of this HTTP path, instead
                          of the gRPC stream.
                        maxLength: 1024
                  agent:
                    type: object
                    description: HAProxy's agent-check protocol. A weight of 25% reads as a usage
                      of 0.75.
                    required:
                    - port
                    properties:
                      port:
                        type: integer
                        description: A port on the backend's own address.
                        minimum: 1
                        maximum: 65535
                      interval:
                        description: 'The time between readings, from 100ms to 1m. Default: 1.'
                        pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h|d))+$
                        minimum: 0
                        x-kubernetes-int-or-string: true
                      send:
                        type: string
                        description: Sent first, like HAProxy's `agent-send`.
                        maxLength: 1024
                      resource:
                        type: string
                        description: 'What the reply stands for. Default: cpu.'
                        enum:
                        - cpu
                        - memory
                        - gpu
                        - gpuMemory
                        - encoder
                        - decoder
                        - vpu
                  prometheus:
                    type: object
                    description: A page in Prometheus's text format. A policy's `target` is looked
                      up on it too.
                    required:
                    - port
                    properties:
                      port:
                        type: integer
                        description: A port on the backend's own address.
                        minimum: 1
                        maximum: 65535
                      interval:
                        description: 'The time between readings, from 100ms to 1m. Default: 1.'
                        pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h|d))+$
                        minimum: 0
                        x-kubernetes-int-or-string: true
                      path:
                        type: string
                        maxLength: 1024
                        description: 'Default: /metrics.'
                      metric:
                        type: string
                        description: The load. A name that ends in `_total` is a counter, and its
                          rate is used.
                        pattern: ^[A-Za-z_:][A-Za-z0-9_:]*$
                        maxLength: 253
                      labels:
                        type: object
                        description: The labels that the metric's series must have. Of several series,
                          the highest counts.
                        maxProperties: 16
                        additionalProperties:
                          type: string
                      resource:
                        type: string
                        description: 'What the metric stands for. Default: cpu.'
                        enum:
                        - cpu
                        - memory
                        - gpu
                        - gpuMemory
                        - encoder
                        - decoder
                        - vpu
                      full:
                        type: number
                        description: 'The metric''s value at full use: 100 for a percentage. Default:
                          1.'
                        minimum: 0
                        exclusiveMinimum: true
              maxSessions:
                type: integer
                description: For each backend.
                minimum: 1
                maximum: 1000000000
              sessionCost:
                type: object
                description: A first guess, until it is learned.
                properties:
                  cpu:
                    type: number
                    minimum: 0
                    maximum: 1
                  memory:
                    type: number
                    minimum: 0
                    maximum: 1
                  gpu:
                    type: number
                    minimum: 0
                    maximum: 1
                  gpuMemory:
                    type: number
                    minimum: 0
                    maximum: 1
                  encoder:
                    type: number
                    minimum: 0
                    maximum: 1
                  decoder:
                    type: number
                    minimum: 0
                    maximum: 1
                  vpu:
                    type: number
                    minimum: 0
                    maximum: 1
              sessionPorts:
                type: array
                description: Every flow to these is a session of its own, despite affinity.
                maxItems: 64
                items:
                  type: integer
                  minimum: 1
                  maximum: 65535
              whenFull:
                type: string
                enum:
                - Spread
                - Reject
                - Wait
                description: 'Default: Spread.'
              rebalance:
                type: object
                description: Evict sessions from a backend that stays over its limit.
                properties:
                  after:
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h|d))+$
                    minimum: 0
                    x-kubernetes-int-or-string: true
                    description: 'Default: 120.'
                  perMinute:
                    type: integer
                    minimum: 1
                    maximum: 6000
                    description: 'Default: 2.'
              healthCheck:
                type: object
                description: How the pods are checked from each node.
                properties:
                  type:
                    type: string
                    description: By default TCP, where the Service has a TCP port. `None` turns passive
                      checks off too.
                    enum:
                    - TCP
                    - HTTP
                    - HTTPS
                    - GRPC
                    - UDP
                    - None
                  port:
                    description: A number, or a name in each backend's `ports`. By default, the first
                      target port.
                    pattern: ^[A-Za-z0-9][A-Za-z0-9._:-]*$
                    minimum: 1
                    maximum: 65535
                    maxLength: 253
                    x-kubernetes-int-or-string: true
                  interval:
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h|d))+$
                    minimum: 0
                    x-kubernetes-int-or-string: true
                    description: 'Default: 2.'
                  timeout:
                    pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h|d))+$
                    minimum: 0
                    x-kubernetes-int-or-string: true
                    description: 'Default: 1.'
                  rise:
                    type: integer
                    description: 'Passes in a row that bring a backend back. Default: 2.'
                    minimum: 1
                    maximum: 100
                  fall:
                    type: integer
                    description: 'Failures in a row that take it out. Default: 3.'
                    minimum: 1
                    maximum: 100
                  path:
                    type: string
                    description: 'HTTP and HTTPS: what to get. By default `/`.'
                    maxLength: 1024
                  serverName:
                    type: string
                    description: The Host header, and the name on the certificate. It is never resolved.
                    pattern: ^[A-Za-z0-9][A-Za-z0-9._:-]*$
                    maxLength: 253
                  grpcService:
                    type: string
                    description: 'GRPC: the service to ask about. By default, the whole server.'
                    pattern: ^[A-Za-z0-9][A-Za-z0-9._:-]*$
                    maxLength: 253
                  tls:
                    type: boolean
                    description: 'GRPC: use TLS. `tlsFiles` implies it. Default: false.'
                  send:
                    type: string
                    description: 'UDP: the text to send. By default, an empty datagram.'
                    maxLength: 1024
                  expect:
                    type: string
                    description: 'UDP: text that the reply must contain. Without it, silence passes.'
                    maxLength: 1024
              rules:
                type: array
                description: The first that matches applies.
                maxItems: 64
                items:
                  type: object
                  required:
                  - backends
                  properties:
                    match:
                      type: object
                      description: Which sessions a rule applies to. An empty list matches all.
                      properties:
                        sources:
                          type: array
                          maxItems: 1024
                          items:
                            type: string
                            format: cidr
                        ports:
                          type: array
                          maxItems: 64
                          items:
                            type: integer
                            minimum: 1
                            maximum: 65535
                    backends:
                      type: object
                      description: The labels that a backend must have.
                      additionalProperties:
                        type: string
              distribution:
                type: object
                description: How new sessions are divided between groups. The algorithm then works
                  within the group.
                required:
                - by
                properties:
                  type:
                    type: string
                    enum:
                    - Even
                    - Weighted
                    - Ordered
                    description: 'Default: Even.'
                  defaultWeight:
                    type: integer
                    description: 'With `Weighted`: for the groups that have no override. Default:
                      1.'
                    minimum: 0
                    maximum: 1000000
                  overrides:
                    type: array
                    description: With `Weighted`.
                    maxItems: 1024
                    items:
                      type: object
                      required:
                      - name
                      - weight
                      properties:
                        name:
                          type: string
                          minLength: 1
                          maxLength: 317
                        weight:
                          type: integer
                          description: A group of weight 0 gets only what `balance` assures it.
                          minimum: 0
                          maximum: 1000000
                  order:
                    type: array
                    description: 'With `Ordered`: fill each of these, then overflow to the next. Other
                      groups come last.'
                    maxItems: 1024
                    items:
                      type: string
                      minLength: 1
                      maxLength: 317
                  by:
                    type: string
                    description: The backend label that names the groups. In Kubernetes, a pod's label,
                      or else its node's.
                    minLength: 1
                    maxLength: 317
              balance:
                type: object
                description: Bounds on each group, which override the distribution.
                required:
                - type
                properties:
                  type:
                    type: string
                    description: '`None` sets no bounds, and never moves a replica from one group
                      to another.'
                    enum:
                    - None
                    - LimitRange
                    - Classful
                  limitRange:
                    type: object
                    properties:
                      min:
                        type: integer
                        description: 'Groups that hold fewer are served first. Default: 0.'
                        minimum: 0
                        maximum: 1000000000
                      max:
                        type: integer
                        description: No group holds more.
                        minimum: 0
                        maximum: 1000000000
                  classful:
                    type: object
                    properties:
                      assured:
                        type: integer
                        description: 'Every group is filled to this first. Default: 0.'
                        minimum: 0
                        maximum: 1000000000
                      softLimit:
                        type: integer
                        description: No group passes this until all have reached it.
                        minimum: 0
                        maximum: 1000000000
                      hardLimit:
                        type: integer
                        description: No group holds more.
                        minimum: 0
                        maximum: 1000000000
              service:
                type: string
                description: The name of a LoadBalancer Service in this namespace.
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                maxLength: 63
              portRanges:
                type: array
                description: Served beside the Service's own ports.
                maxItems: 64
                items:
                  type: object
                  required:
                  - port
                  - endPort
                  properties:
                    port:
                      type: integer
                      minimum: 1
                      maximum: 65535
                    endPort:
                      type: integer
                      description: The last port of the range.
                      minimum: 1
                      maximum: 65535
                    protocol:
                      type: string
                      enum:
                      - TCP
                      - UDP
                      description: 'Default: TCP.'
                    targetPort:
                      type: integer
                      description: Where the range starts on the pods. By default, at the same port.
                      minimum: 1
                      maximum: 65535
          status:
            type: object
            description: What the controller found.
            properties:
              conditions:
                type: array
                items:
                  type: object
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  properties:
                    type:
                      type: string
                    status:
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      type: string
                    observedGeneration:
                      type: integer
