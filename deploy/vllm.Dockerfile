# From the repository's root: ./dev wheel && docker build -f deploy/vllm.Dockerfile -t vllm-attnprep dist
FROM vllm/vllm-openai:v0.36.0
COPY attnprep-*.whl /tmp/
RUN python3 -m pip install --no-cache-dir /tmp/attnprep-*.whl
