# docs/deployment.md explains these. A size is a Kubernetes quantity, and a time is like 90s or 2m.

image:
  # Where you have pushed the image of deploy/Dockerfile.
  repository: expertd
  # Default: the chart's appVersion.
  tag: ""
  # sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Each tenant's socket is HOST_DIRECTORY/TENANT/expertd.sock on the node.
hostDirectory: /run/expertd
# By name, each with any of users, gpus, priority, memory, groups and connections. The tenant
# "default" is always there. Without users, whoever reaches a tenant's directory may connect.
#   chat: {users: [1000], memory: 32Gi}
#   batch: {priority: low, groups: 4}
tenants: {}

# How long groups wait for a pod's replacement, and so also for a node that has died.
gracePeriod: 2m
update:
  # Or OnDelete, to drain each node before you delete its pod.
  strategy: RollingUpdate
  maxUnavailable: 1
  # Time for a new daemon to take its groups over, before the next node's goes.
  minReadySeconds: 10

gpu:
  # Shows the daemon every GPU, and makes it fail without one. It requests none.
  enabled: true
  # Empty if the NVIDIA runtime is the nodes' default.
  runtimeClassName: nvidia
  # auto, host or direct.
  path: auto

rdma:
  # Requires an RDMA port, and lets the daemon lock memory.
  enabled: false
  # Of a device plugin that shares its devices, such as {rdma/hca_shared_devices_a: 1}.
  resources: {}
  # Lets daemons with and without RDMA work together, over TCP.
  allowTcp: false
  gidIndex: null
  trafficClass: null
  serviceLevel: null
# RDMA ports, and one interface for TCP. Default: every port, and the pod's interface.
netDevices: []
# For RoCE, unless podAnnotations give the pod an interface on that network.
hostNetwork: false
ports:
  grpc: 7410
  metrics: 7411
  health: 7412

# The requests are one core and 1Gi for the daemon itself, and these.
sizing:
  # Busy threads: one for each rail, and one for each rank with the daemon executor. Default:
  # 2, or with rdma.enabled one for each of netDevices, or without those 8.
  pollers: null
  # The host memory of all groups on a node.
  hostWindows: 4Gi
# Laid over those requests. A limit on CPU throttles the pollers, and so every rank.
resources: {}
# Default: a class of the chart's own, above any workload's.
priorityClassName: ""

tls:
  # generated: the chart makes a CA and a certificate at install, and keeps them at upgrades.
  # secret: from secretName. certManager: from cert-manager. insecure: plaintext.
  mode: generated
  # With tls.crt, tls.key and ca.crt.
  secretName: ""
  # For cert-manager, as {name: ..., kind: ClusterIssuer}. Default: a CA for this release alone.
  issuerRef: {}
  # The DNS name in the daemons' certificate.
  name: expertd
  # Names of the certificates that may drain, evict and probe. In a pod, expertctl always can, for
  # that pod's daemon alone.
  admins: []

networkPolicy:
  enabled: true
  # Peers of a NetworkPolicy that may reach gRPC, besides the daemons.
  readers: []
  # Those that may reach the metrics.
  scrapers:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/name: prometheus

# The first two need the Prometheus operator. Give them the labels that it selects.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap, for the sidecar of Grafana's chart.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# Default: with gpu.enabled, nvidia.com/gpu.present=true.
nodeSelector: {}
affinity: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
podLabels: {}
podAnnotations: {}
# More flags of the daemon, such as --stall-after=10s.
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# Fails the install if the cluster lacks what the values name, or would refuse the pods.
checkCluster: true
