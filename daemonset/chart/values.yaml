image:
  # No image is published: build it, then load it on each node or push it to your registry.
  repository: localhost/headroom
  tag: ""  # by default, the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# Serve LoadBalancer Services of this class. Empty: those that have no class.
lbClass: headroom.internal/xdp

# CIDRs or ranges to give to Services. AddressPool objects can say more.
addresses: []

# Nodes with the same value of this label are a pool: it has its own addresses and keeps its sessions.
poolLabel: apps.openyurt.io/nodepool

# A Secret whose `key` authenticates peers. By default, the chart makes one and upgrades keep it.
poolKeySecret: ""

# False for a second release in one cluster, which uses the first one's definitions.
installCRDs: true

logFormat: text
logLevel: info

dispatcher:
  # The keys of a configuration file that are not about Services: interfaces, attach, maxFlows, ...
  settings:
    # Place pods and host processes that call a VIP at connect(). null leaves them to kube-proxy.
    socketHooks: /
  # Metrics and probes, on the node's address.
  metricsPort: 9180
  # For overflow between sites: a Secret with tokens.yaml, tls.crt, tls.key, token and ca.crt.
  sitesSecret: ""
  sitesPort: 9443
  kubeletDir: /var/lib/kubelet
  # With NVIDIA GPUs, the class whose runtime provides NVML: often `nvidia`.
  runtimeClassName: ""
  capabilities:
    - BPF              # load programs and open maps
    - PERFMON          # the verifier's pointer arithmetic
    - SYS_ADMIN        # open attached programs and their types by ID
    - NET_ADMIN        # attach them; routes and neighbours
    - NET_RAW          # announce addresses
    - SYS_RESOURCE     # locked memory, on Linux 5.10
    - SYS_PTRACE       # find the GPUs that a pod's processes have open
    - DAC_READ_SEARCH  # the same
  # For a container runtime that is too old to know these capabilities.
  privileged: false
  priorityClassName: system-node-critical
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  resources:
    requests: {cpu: 50m, memory: 200Mi}

controller:
  replicas: 1
  priorityClassName: system-cluster-critical
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
  resources:
    requests: {cpu: 10m, memory: 80Mi}

# Acts on PoolScalers.
scaler:
  enabled: false
  # The names of the Secrets that it may read kubeconfigs from, in any namespace. Empty: any name.
  kubeconfigSecrets: []
  # Mark pods with their sessions, so that those with the fewest are ended first.
  podDeletionCost: true
  replicas: 1
  priorityClassName: ""
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
  resources:
    requests: {cpu: 10m, memory: 80Mi}

# How long `helm uninstall` waits for the nodes to be cleaned, in seconds.
uninstallTimeout: 120
