# Values for vLLM's production-stack chart, installed as the release `vllm`: three stock replicas.
routerSpec:
  enableRouter: false  # The gateway does the routing. A router that tenants can reach would go round it.
servingEngineSpec:
  # vLLM's image has this user. With these two settings the pods meet the `restricted` standard.
  securityContext:
    runAsUser: 2000
    runAsGroup: 0
    fsGroup: 0
    seccompProfile: {type: RuntimeDefault}
  containerSecurityContext:
    runAsNonRoot: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
  # The default would need three spare GPUs.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  modelSpec:
    - name: stock
      repository: partywall-vllm  # Built from deploy/vllm/Dockerfile, and pushed to your own registry.
      tag: 0.1.0
      modelURL: meta-llama/Llama-3.1-8B-Instruct
      hf_token: {secretName: huggingface, secretKey: HF_TOKEN}
      replicaCount: 3
      requestCPU: 8
      requestMemory: 32Gi
      requestGPU: 1
      vllmConfig:
        enablePrefixCaching: true
        # Without a timeout vLLM drops its replies when it stops. production-stack-drain.yaml gives it that time.
        extraArgs: [--enable-prompt-tokens-details, --shutdown-timeout=60]
