# The image built from deploy/Dockerfile. Required.
image: ""
imagePullSecrets: []
replicas: 1

# The engine's container: any field of a Kubernetes container. `image` is required. The chart adds
# the GPUs, the socket folder, /dev/shm and the variables ATTNPREP_ADDRESS and ATTNPREP_SOCKET_DIR.
engine:
  image: ""
  securityContext:
    allowPrivilegeEscalation: false
    capabilities:
      drop: [ALL]

gpu:
  # GPUs of a pod, each with a sidecar at /run/attnprep/gpuN.sock.
  count: 1
  deviceClassName: gpu.nvidia.com
  mps:
    # Makes hand-offs fast, but an engine's crash may then take the cache with it.
    enabled: false
    # The mpsConfig of NVIDIA's DRA driver. Its release 0.4.1 refuses `multiUser`.
    config: {}

# Caches to make before the engine starts, as for `attnprep serve --caches`. For example:
#   kv:
#     model: {preset: deepseek-v4-flash, managed: true, budget_bytes: 40000000000}
caches: {}

# Runs a keeper beside each sidecar, so that the caches outlive the sidecar's crash or upgrade.
durable: true
# With OnDelete, `helm upgrade` leaves the pods running, and you change their images in place.
updateStrategy: RollingUpdate

# More flags of `attnprep serve`, such as `workspace_mib: 8192`. With `tcp_address: HOST:PORT`,
# sidecar N listens on PORT plus N, and pod P gets a Service RELEASE-P-attnprep.
flags: {}

# Of each sidecar. A CPU limit would throttle it in the middle of a step.
resources:
  requests: {cpu: "2", memory: 2Gi}
  limits: {memory: 4Gi}

# How long a sidecar may take to get its memory and load its snapshot.
startupSeconds: 900
# The engine stops first, and then the sidecars one after another, all within one grace period.
stopSeconds:
  engine: 120
  # Each sidecar's, to drain; and with snapshots, to write them.
  drain: 30
  snapshot: 150
# Default: the sum of those, and at least 300.
terminationGracePeriodSeconds: null

# Keeps the sequences of managed caches across an orderly restart, on a volume for each pod.
snapshots:
  enabled: false
  size: 200Gi
  storageClassName: ""

# The engine's NCCL buffers live there too.
shmSize: 8Gi

# The engine and the sidecars must run as one user.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault

# More volumes, and more mounts for the sidecars: a config.json or TLS files, say.
volumes: []
volumeMounts: []

podAnnotations: {}
serviceAccountName: ""
priorityClassName: ""
runtimeClassName: ""
affinity: {}
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# RELEASE-engine, over all pods, if `engine.ports` has any.
service:
  type: ClusterIP
  annotations: {}

# An evicted pod loses its cache, so only so many may be down at once.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Lets nothing in but to `engine.ports`, the metrics and the sidecars' TCP ports. Each list holds
# the peers of a NetworkPolicy. The release's own pods always reach the TCP ports; for the other
# two, an empty list means anybody.
networkPolicy:
  enabled: false
  engineFrom: []
  metricsFrom: []
  tcpFrom: []

monitoring:
  # "[::]" in an IPv6-only cluster.
  host: 0.0.0.0
  # Sidecar N serves /metrics on this port plus N.
  port: 9464
  # These two need the Prometheus operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # For the three of them, to match your Prometheus's selectors.
  labels: {}
