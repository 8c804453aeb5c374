# Built from the Dockerfile, and pushed to your own registry.
image: partywall:0.1.0
replicas: 2
# With windows or pacing, set this to Recreate: gateways that differ in those refuse to run together.
strategy: RollingUpdate
# A Secret with PARTYWALL_SECRET, and with each key that the policy names by `env`.
secret: partywall
# The policy's text: --set-file policy=policy.yaml. It must have `store: {env: PARTYWALL_STORE}`.
policy: ""
store:
  image: valkey/valkey:9.1.0
  storage: 1Gi
engines:
  # The labels of every engine's pod. production-stack gives its engines the name of its own release.
  labels: {helm-release-name: vllm}
  # Each gets a headless Service, RELEASE-NAME, for `discover: dns`. Its pods have the label `model: NAME`.
  models: [stock, private]
  port: 8000
monitoring:
  namespace: monitoring
  # That port also serves completions, so whoever can reach it goes round every control.
  scrapesEngines: false
