{{- /* A reload cannot take a new variable, or turn TLS on or off. So those changes to the policy replace the pods. */}}
{{- $atStart := list (empty (include "partywall.policy" . | fromJson).tls) }}
{{- range include "partywall.secrets" . | fromJsonArray }}
  {{- if hasPrefix "env:" . }}{{ $atStart = append $atStart . }}{{ end }}
{{- end }}
{{- $annotations := dict "partywall/read-at-start" (toJson $atStart | sha256sum) }}
{{- if not (include "partywall.hasPodMonitor" .) }}
  {{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9400") }}
{{- end }}
{{- range include "partywall.gateways" . | fromJsonArray }}
{{- $labels := dict "partywall/gateway" .name | toJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .name }}-policy
data:
  policy.yaml: {{ include "partywall.policyFor" (list $ .) | quote }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .name }}
spec:
  {{- /* Calibration takes the whole engine, and a gateway would overwrite its shares four times a second. */}}
  replicas: {{ ternary 0 (.replicas | default $.Values.replicas) $.Values.calibration.enabled }}
  strategy:
    type: {{ $.Values.strategy }}
    {{- if eq $.Values.strategy "RollingUpdate" }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations: {{ merge dict $.Values.podAnnotations $annotations | toJson }}
    spec:
      {{- include "partywall.pod" (list $ $.Values 10001 10001) | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "partywall.gatewayGrace" $ }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {{ $labels }}}
      containers:
        - name: gateway
          {{- include "partywall.container" (list $ $.Values.image true) | nindent 10 }}
          # The kubelet replaces the mounted policy and keys when they are edited, and --watch then reloads them.
          args: [serve, /etc/partywall/policy.yaml, --watch, --host, 0.0.0.0, --admin-host, 0.0.0.0,
                 --admin-port, "9400", --drain-seconds, "{{ $.Values.drainSeconds }}"]
          env:
            - {name: PARTYWALL_STORE, value: {{ .existingStore | default (printf "redis://%s-store:6379" .name) | quote }}}
            - {{ include "partywall.fromSecret" (list $.Values.secret "PARTYWALL_SECRET") }}
          envFrom:
            - secretRef: {name: {{ $.Values.secret | quote }}}
          ports:
            - {name: tenants, containerPort: 8400}
            - {name: admin, containerPort: 9400}
          lifecycle:
            preStop: {sleep: {seconds: 5}}  # Until the Service has stopped sending it new connections.
          startupProbe:
            httpGet: {path: /health, port: admin}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /ready, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: admin}
            timeoutSeconds: 5
          resources: {{ toJson $.Values.resources }}
          volumeMounts:
            - {name: policy, mountPath: /etc/partywall, readOnly: true}
            - {name: secret, mountPath: /etc/partywall-secret, readOnly: true}
      volumes:
        - name: policy
          configMap: {name: {{ .name }}-policy}
        - name: secret
          secret: {secretName: {{ $.Values.secret | quote }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .name }}
spec:
  selector: {{ $labels }}
  ports:
    - {name: http, port: 8400, targetPort: tenants}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .name }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ $labels }}
{{- end }}
