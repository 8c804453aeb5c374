# Values for vLLM's production-stack chart, installed as the release `vllm`: three stock replicas, and one with shares.
routerSpec:
  enableRouter: false  # The gateway does the routing. A router that tenants can reach would go round it.
servingEngineSpec:
  modelSpec:
    - &stock
      name: stock
      repository: partywall-vllm  # Built from deploy/vllm/Dockerfile, and pushed to your own registry.
      tag: 0.1.0
      modelURL: meta-llama/Llama-3.1-8B-Instruct
      replicaCount: 3
      requestCPU: 8
      requestMemory: 32Gi
      requestGPU: 1
      vllmConfig:
        enablePrefixCaching: true
        extraArgs: [--enable-prompt-tokens-details]
    - <<: *stock
      name: private
      replicaCount: 1
      vllmConfig:
        enablePrefixCaching: true
        extraArgs: [--enable-prompt-tokens-details, --scheduler-cls, partywall.vllm.Scheduler]
      env:
        - {name: PARTYWALL_CONTROL, value: "0.0.0.0:8001"}
        - name: PARTYWALL_SECRET
          valueFrom:
            secretKeyRef: {name: partywall, key: PARTYWALL_SECRET}
