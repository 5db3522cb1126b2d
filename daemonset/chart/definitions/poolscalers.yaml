# Written by scripts/crds from dispatcher/model. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: poolscalers.headroom.internal
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: headroom.internal
  scope: Namespaced
  names:
    kind: PoolScaler
    plural: poolscalers
    categories:
    - headroom
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Desired
      type: integer
      jsonPath: .spec.replicas
    - name: Replicas
      type: integer
      jsonPath: .status.replicas
    - name: Clusters
      type: integer
      jsonPath: .status.clusters
    - name: Accepted
      type: string
      jsonPath: .status.conditions[?(@.type=="Accepted")].status
    - name: State
      type: string
      jsonPath: .status.conditions[?(@.type=="Scaled")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: Divides replicas between workloads in several node pools or clusters.
        required:
        - spec
        properties:
          spec:
            type: object
            description: Divides replicas between workloads in several node pools or clusters.
            required:
            - replicas
            - targets
            properties:
              replicas:
                type: integer
                description: In all the targets together.
                minimum: 0
                maximum: 100000
              targets:
                type: array
                description: One that is taken off this list keeps the replicas that it has.
                minItems: 1
                maxItems: 1024
                items:
                  type: object
                  required:
                  - name
                  - ref
                  properties:
                    name:
                      type: string
                      description: What `distribution` and the status call it.
                      pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$
                      maxLength: 253
                    ref:
                      type: object
                      description: A workload with a scale subresource, in a namespace named like
                        the PoolScaler's.
                      required:
                      - apiVersion
                      - kind
                      - name
                      properties:
                        apiVersion:
                          type: string
                          pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[a-z0-9]+$
                          maxLength: 317
                        kind:
                          type: string
                          pattern: ^[A-Za-z][A-Za-z0-9]*$
                          maxLength: 63
                        name:
                          type: string
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          maxLength: 253
                    kubeconfigSecret:
                      type: string
                      description: A Secret in this namespace with the kubeconfig of its cluster.
                        By default, this cluster.
                      pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      maxLength: 253
              distribution:
                type: object
                description: Which group gets the next session or replica.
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
              pendingTimeout:
                description: 'The replicas of pods that stay Pending this long move to a target with
                  room. Default: 120.'
                pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h|d))+$
                minimum: 0
                x-kubernetes-int-or-string: true
              retryAfter:
                description: 'How long until a target that lacked room is tried again. Default: 600.'
                pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h|d))+$
                minimum: 0
                x-kubernetes-int-or-string: true
              selector:
                type: string
                description: The pods that an HPA should measure. By default, what the targets' selectors
                  share.
                minLength: 1
                maxLength: 4096
          status:
            type: object
            description: What the scaler found.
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
              replicas:
                type: integer
                description: 'The pods of all the targets together. Default: 0.'
              clusters:
                type: integer
                description: 'How many clusters have replicas. Default: 0.'
              selector:
                type: string
              targets:
                type: array
                items:
                  type: object
                  required:
                  - name
                  - state
                  properties:
                    name:
                      type: string
                    state:
                      type: string
                      enum:
                      - Scaled
                      - NoRoom
                      - Unreachable
                      - BadKubeconfig
                      - NotFound
                      - NotScalable
                      - AlreadyScaled
                    message:
                      type: string
                    uid:
                      type: string
                      description: Of the workload, while this PoolScaler is the one that scales it.
                    replicas:
                      type: integer
                      description: What it is set to. While it cannot be reached, what it is taken
                        to hold.
                    pods:
                      type: integer
                      description: 'Default: 0.'
                    room:
                      type: integer
                      description: How many replicas it was found to have room for.
