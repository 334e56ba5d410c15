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
    # The mpsConfig of NVIDIA's DRA driver. Without multiUser, only root reaches its MPS server.
    config:
      multiUser: true

# Caches to make before the engine starts, as for `attnprep serve --caches`. For example:
#   kv:
#     model: {preset: deepseek-v4-flash, managed: true, budget_bytes: 40000000000}
caches: {}

# More flags of `attnprep serve`, such as `workspace_mib: 8192`.
flags: {}

# Of each sidecar. A CPU limit would throttle it in the middle of a step.
resources:
  requests: {cpu: "2", memory: 2Gi}
  limits: {memory: 4Gi}

# How long a sidecar may take to get its memory and load its snapshot.
startupSeconds: 900
# For the engine to stop, and then for the sidecars to drain and write their snapshots.
terminationGracePeriodSeconds: 300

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

nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

monitoring:
  # Sidecar N serves /metrics on this port plus N.
  port: 9464
  # These two need the Prometheus operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # For the three of them, to match your Prometheus's selectors.
  labels: {}
