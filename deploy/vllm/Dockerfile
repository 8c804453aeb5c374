# vLLM with Partywall's scheduler. From the repository's root: docker build -f deploy/vllm/Dockerfile .
FROM vllm/vllm-openai:v0.36.0
COPY pyproject.toml README.md LICENSE /opt/partywall/
COPY src /opt/partywall/src
# What runs inside vLLM needs nothing that vLLM does not have.
RUN python3 -m pip install --no-cache-dir --no-deps /opt/partywall
