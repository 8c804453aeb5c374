# A tenant that can reach the engine, the store or the admin port goes round every control.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-the-gateway-reaches-engine-and-store
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [engine, store]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: partywall}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: only-monitoring-reaches-the-admin-port
spec:
  podSelector:
    matchLabels: {app: partywall}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8400
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: 9400
