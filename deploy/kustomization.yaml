# The gateway, in front of pods labelled `app: engine` and `app: store` that you already run.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [kubernetes/gateway.yaml, kubernetes/network-policy.yaml]
configMapGenerator:
  - {name: partywall-policy, files: [policy.yaml]}
