# Written by scripts/crds from dispatcher/model. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: addresspools.headroom.internal
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: headroom.internal
  scope: Cluster
  names:
    kind: AddressPool
    plural: addresspools
    categories:
    - headroom
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Addresses
      type: string
      jsonPath: .spec.addresses
    - name: Node pools
      type: string
      jsonPath: .spec.nodePools
    - name: Assigned
      type: integer
      jsonPath: .status.assigned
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
        description: Addresses to give to LoadBalancer Services.
        required:
        - spec
        properties:
          spec:
            type: object
            description: Addresses to give to LoadBalancer Services.
            required:
            - addresses
            properties:
              addresses:
                type: array
                description: CIDRs, ranges such as `192.0.2.10-192.0.2.20`, or single addresses.
                minItems: 1
                maxItems: 1024
                items:
                  type: string
                  pattern: ^[0-9A-Fa-f.:]+(/[0-9]{1,3}| ?- ?[0-9A-Fa-f.:]+)?$
                  maxLength: 96
              nodePools:
                type: array
                description: The node pools that use the addresses. Each is a network of its own,
                  and can use them all. By default every node pool draws on the addresses, and no
                  two get the same one.
                maxItems: 4096
                items:
                  type: string
                  pattern: ^[A-Za-z0-9][A-Za-z0-9._-]*$
                  maxLength: 63
              interfaces:
                type: array
                description: The interfaces on which clients reach the addresses.
                maxItems: 64
                items:
                  type: string
                  pattern: ^[^/:\s\x00-\x1f]{1,15}$
              autoAssign:
                type: boolean
                description: 'If false, only a Service that asks for this pool or for one of its addresses
                  gets one. Default: true.'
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
              assigned:
                type: integer
                description: How many of the addresses are in use.
