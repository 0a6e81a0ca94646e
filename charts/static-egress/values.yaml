# The names are kube-egress-gateway's where it has the same setting.

common:
  # Where the images that `make images` builds have been pushed.
  imageRepository: localhost
  # The chart's appVersion if empty.
  imageTag: ""
  imagePullSecrets: []
  # The port on gateway nodes that the load balancer probes.
  gatewayLbProbePort: 8082

config:
  # The contents of azure.json. See docs/install.md.
  azureCloudConfig: {}
  # Or a Secret in this namespace that has it under the key azure.json.
  existingSecret: ""
  # More certificates to trust when calling Azure, as PEM.
  caBundle: ""

# Installs only the controller, which then changes nothing and answers `kubectl egress check` and `plan`.
dryRun: false

# Which namespaces may claim which pools and prefixes. If empty, any may. For example:
#   - namespaces: [payments]
#     pools: [gwpool, my-group/my-scale-set]
#     prefixes: [/subscriptions/.../publicIPPrefixes/partner]
claimPolicy: []

tunnel:
  # The MTU of new pods' tunnels. 1340 keeps packets within the 1400 above which Azure may fragment.
  mtu: 1340
  # How pods reach gateway nodes: Direct, with the load balancer as a fallback, or LoadBalancer alone.
  path: Direct
  # Finds a dead gateway node by probing. false leaves that to WireGuard's own timers, for comparison.
  probing: true

drain:
  # How long connections may stay on a gateway node after it is cordoned. Those left are then reset.
  deadlineSeconds: 600
  # Makes `kubectl drain` wait for them, by a pod on each gateway node that cannot be evicted.
  guard: true

nodeRestriction:
  # Admission policies that let each agent write only what belongs to its own node. See docs/security.md.
  enabled: true

schedulingGuard:
  # Keeps annotated pods off nodes where the CNI plugin is not in place, by giving them a nodeSelector.
  # That needs an API server with MutatingAdmissionPolicy.
  enabled: true
  # What happens to an annotated pod that still lacks the nodeSelector: Warn or Deny.
  unguardedPods: Warn

# The controller.
gatewayControllerManager:
  enabled: true
  # Here and below, an empty repository or tag means the one under `common`.
  imageRepository: ""
  imageName: static-egress-controller
  imageTag: ""
  imagePullPolicy: IfNotPresent
  replicas: 1
  leaderElect: true
  healthProbeBindPort: 8081
  # Where `kubectl egress check` and `plan` reach it, through the API server.
  reviewBindPort: 8083
  # How often each pool is read from Azure when nothing is happening.
  azureSyncSeconds: 40
  # The client id of an identity that is federated with the controller's service account.
  workloadIdentityClientId: ""
  extraEnv: []
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 10m, memory: 64Mi}
    limits: {memory: 512Mi}

# The gateway agent, on gateway nodes.
gatewayDaemonManager:
  enabled: true
  imageRepository: ""
  imageName: static-egress-agent
  imageTag: ""
  imagePullPolicy: IfNotPresent
  healthProbeBindPort: 8081
  extraEnv: []
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}
  # For the process beside it that answers the load balancer's probe.
  probeResources:
    requests: {cpu: 5m, memory: 8Mi}
    limits: {memory: 64Mi}

# The pod agent and its CNI plugin, on all other Linux nodes.
gatewayCNIManager:
  enabled: true
  imageRepository: ""
  imageName: static-egress-agent
  imageTag: ""
  imagePullPolicy: IfNotPresent
  healthProbeBindPort: 8739
  # Ranges that never go through a gateway, besides the Service, pod and node ranges that the
  # cluster publishes. With Azure CNI, add the pods' subnet or overlay range.
  exceptionCidrs: []
  # It must sort before the cluster's own network configuration.
  cniConfigFileName: 01-egressgateway.conflist
  cniConfigDirectory: /etc/cni/net.d
  cniBinaryDirectory: /opt/cni/bin
  extraEnv: []
  # On a node without the agent, a pod's annotation has no effect.
  nodeSelector: {}
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  resources:
    # Enough CPU to keep probing on a busy node.
    requests: {cpu: 50m, memory: 32Mi}
    limits: {memory: 256Mi}

# WireGuard for nodes whose kernel lacks it. Nodes that have the module still use that.
userspaceWireguard:
  enabled: false
  imageRepository: ""
  imageName: static-egress-agent
  imageTag: ""
  imagePullPolicy: IfNotPresent
  extraEnv: []
  priorityClassName: system-node-critical
  resources:
    # Enough CPU to answer probes on a busy node.
    requests: {cpu: 50m, memory: 32Mi}
    limits: {memory: 1Gi}
