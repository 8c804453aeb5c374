apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-policy
data:
  policy.yaml: {{ required "pass --set-file policy=policy.yaml" .Values.policy | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  strategy: {type: {{ .Values.strategy }}}
  selector:
    matchLabels: {partywall/gateway: {{ .Release.Name | quote }}}
  template:
    metadata:
      labels: {partywall/gateway: {{ .Release.Name | quote }}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75
      containers:
        - name: gateway
          image: {{ .Values.image | quote }}
          # The kubelet replaces the mounted policy when it is edited, and --watch then reloads it.
          args: [serve, /etc/partywall/policy.yaml, --watch, --host, 0.0.0.0, --admin-host, 0.0.0.0, --admin-port, "9400"]
          env:
            - {name: PARTYWALL_STORE, value: "redis://{{ .Release.Name }}-store:6379"}
          envFrom:
            - secretRef: {name: {{ .Values.secret | quote }}}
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
          configMap: {name: {{ .Release.Name }}-policy}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  selector: {partywall/gateway: {{ .Release.Name | quote }}}
  ports:
    - {name: http, port: 8400, targetPort: tenants}
{{- range .Values.engines.models }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-{{ . }}
spec:
  clusterIP: None
  selector: {{ merge (dict "model" .) $.Values.engines.labels | toJson }}
  ports:
    - {name: http, port: {{ $.Values.engines.port }}}
{{- end }}
