# Serves DeepSeek-V4-Flash with vLLM and the plugin. Set `image`, and set `engine.image` to the one
# built from deploy/vllm.Dockerfile. When vLLM's container restarts, it finds its prefixes again.
gpu: {count: 4}
engine:
  command: [vllm, serve]
  args:
    - deepseek-ai/DeepSeek-V4-Flash
    - --tensor-parallel-size=4
    - --additional-config.attnprep.address=unix:/run/attnprep/gpu{rank}.sock
  # The pod's user has no home, and no name for PyTorch to look up.
  env:
    - {name: HOME, value: /home/vllm}
    - {name: USER, value: vllm}
  volumeMounts:
    - {name: home, mountPath: /home/vllm}
  ports:
    - {name: http, containerPort: 8000}
  startupProbe:
    httpGet: {path: /health, port: http}
    periodSeconds: 10
    failureThreshold: 360
  readinessProbe:
    httpGet: {path: /health, port: http}
# For the weights and vLLM's compiled kernels. A persistent volume would keep them past the pod.
volumes:
  - {name: home, emptyDir: {}}
# vLLM's outputs are its own, so the sidecars' arenas can be small.
flags: {workspace_mib: 16, staging_mib: 16}
