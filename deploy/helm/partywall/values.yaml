# The policy's text: --set-file policy=policy.yaml. It must have `store: {env: PARTYWALL_STORE}`.
policy: ""
# A Secret with PARTYWALL_SECRET, PARTYWALL_STORE_PASSWORD and the tenants' keys. The policy names its entry NAME as
# `{file: /etc/partywall-secret/NAME}`. `{env: NAME}` works too, but then only a new pod sees a new value.
secret: partywall

# Built from the Dockerfile, and pushed to your own registry.
image: partywall:0.1.0
# These two apply to every pod. A pull secret is written as {name: NAME}.
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The next values are the gateways'.
replicas: 2
# With windows or pacing, set this to Recreate: gateways that differ in those refuse to run together.
strategy: RollingUpdate
# How long a gateway or a private replica that is told to stop may go on with its replies.
drainSeconds: 60
# Who may reach the common gateway, as the peers of a NetworkPolicy. An empty list lets everyone in.
from: []
# There is no CPU limit, because throttling would delay frames.
resources:
  requests: {cpu: "1", memory: 256Mi}
  limits: {memory: 2Gi}
podAnnotations: {}
# The calibration Job follows these four too, so that it measures from where the gateways run.
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""

# Sensitive tenants that get a gateway and a store of their own, behind the Service RELEASE-TENANT. Each entry has a
# `tenant` and a `from`. It may have `replicas`, and `existingStore`, which is like `store.existing`.
ownGateways: []

store:
  # The URL of a Valkey or Redis that you already run, without its password. The chart then starts none for the common
  # gateway. Its maxmemory-policy must be noeviction.
  existing: ""
  image: valkey/valkey:9.1.0
  storage: 1Gi
  storageClassName: ""
  resources:
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# vLLM with Partywall's scheduler, behind the headless Service RELEASE-private. Its ports are 8000, and 8001 for control.
privateReplica:
  # What `vllm serve` loads. Without it, the chart starts no engine.
  model: ""
  # Built from deploy/vllm/Dockerfile, and pushed to your own registry.
  image: partywall-vllm:0.1.0
  replicas: 1
  # More flags for `vllm serve`, and more entries for the container's `env`.
  args: []
  env: []
  # A Secret whose entry HF_TOKEN may download the model.
  tokenSecret: ""
  # A PersistentVolumeClaim that keeps the weights. Without it, each new pod downloads them.
  cacheClaim: ""
  gpus: 1
  # These are both requests and limits, so a node with the static CPU manager policy keeps the cores for this pod.
  cpus: 8
  memory: 32Gi
  # A new pod starts before the old one stops, which takes a spare GPU. Without one, swap the two numbers.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# Engines that something else runs in this namespace. Only the gateways may then reach them.
engines:
  # Labels that all of their pods have. There is no default, since Helm would merge yours into it.
  labels: {}
  # Each value of the label `modelLabel` that is listed in `models` gets a headless Service, RELEASE-VALUE.
  modelLabel: model
  models: []
  port: 8000
  # An install fails if a model has no pod. Set this to true if you start the engines later, or scale them to zero.
  mayBeAbsent: false
  # The names of the policy's backends that this chart does not guard. You must keep tenants off them yourself.
  elsewhere: []

calibration:
  # This stops the gateways, and runs a Job that measures the engines and prints the policy with the result.
  enabled: false
  # More flags for `partywall calibrate`.
  args: []

monitoring:
  # The namespace that may reach the gateways' admin port.
  namespace: monitoring
  # With auto, there is a PodMonitor if the cluster knows that kind. Otherwise the pods have prometheus.io annotations.
  podMonitor: auto
  # The labels by which your Prometheus selects a PodMonitor, such as {release: kube-prometheus-stack}.
  labels: {}
  # That port also serves completions, so whoever can reach it goes round every control.
  scrapesEngines: false
