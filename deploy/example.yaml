# An engine and its attnprep sidecar on one GPU, without Helm. Replace the two images.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: v1
kind: Pod
metadata:
  name: engine
  labels: {app.kubernetes.io/name: attnprep}
spec:
  shareProcessNamespace: true
  securityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: one-gpu}
  initContainers:
    - name: attnprep
      image: registry.example/attnprep:mine
      restartPolicy: Always
      args:
        - serve
        - --device=cuda
        - --metrics_address=0.0.0.0:9464
        - '--caches={"kv": {"model": {"preset": "deepseek-v4-flash", "managed": true, "budget_bytes": 20000000000}}}'
      ports:
        - {name: metrics, containerPort: 9464}
      startupProbe:
        exec: {command: [attnprep, ready]}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 450
      readinessProbe:
        exec: {command: [attnprep, ready]}
        timeoutSeconds: 5
      resources:
        claims: [{name: gpu}]
        requests: {cpu: "2", memory: 2Gi}
        limits: {memory: 4Gi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts: &shared
        - {name: sockets, mountPath: /run/attnprep}
        - {name: shm, mountPath: /dev/shm}
  containers:
    - name: engine
      image: registry.example/engine:1
      env:
        - {name: ATTNPREP_ADDRESS, value: "unix:/run/attnprep/gpu0.sock"}
      resources:
        claims: [{name: gpu}]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts: *shared
  volumes:
    - name: sockets
      emptyDir: {medium: Memory, sizeLimit: 1Mi}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: 8Gi}
