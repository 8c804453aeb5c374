# Values for Partywall's chart: a private replica, beside the stock replicas of production-stack.yaml.
privateReplica:
  model: meta-llama/Llama-3.1-8B-Instruct
  tokenSecret: huggingface
engines:
  labels: {helm-release-name: vllm}
  models: [stock]
# For stock replicas that llm-d runs, write this instead. Their Service is then partywall-qwen3-32b.
#   engines:
#     labels: {llm-d.ai/guide: optimized-baseline}
#     modelLabel: llm-d.ai/model
#     models: [Qwen3-32B]
ownGateways:
  - tenant: clinic
    # Whoever reaches this gateway can time it, even with no key. So admit only the tenant, or the proxy that checks it.
    from:
      - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: clinic}}
