apiVersion: apps/v1
kind: Deployment
metadata:
  name: partywall
spec:
  replicas: 2
  # Replicas with different windows or pacing refuse to run together, which would stall a rolling update.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: partywall}
  template:
    metadata:
      labels: {app: partywall}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75
      containers:
        - name: gateway
          image: partywall:0.1.0  # Built from the Dockerfile, and pushed to your own registry.
          args: [serve, /etc/partywall/policy.yaml, --host, 0.0.0.0, --admin-host, 0.0.0.0, --admin-port, "9400"]
          envFrom:
            - secretRef: {name: partywall}  # CLINIC_KEY, BLOG_KEY, PARTYWALL_STORE and PARTYWALL_SECRET
          ports:
            - {name: tenants, containerPort: 8400}
            - {name: admin, containerPort: 9400}
          lifecycle:
            preStop: {sleep: {seconds: 5}}  # Until the Service has stopped sending it new connections.
          readinessProbe:
            httpGet: {path: /ready, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: admin}
          resources:
            # No CPU limit: throttling would delay frames.
            requests: {cpu: "1", memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: policy, mountPath: /etc/partywall, readOnly: true}
      volumes:
        - name: policy
          configMap: {name: partywall-policy}
---
apiVersion: v1
kind: Service
metadata:
  name: partywall
spec:
  selector: {app: partywall}
  ports:
    - {name: http, port: 8400, targetPort: tenants}
