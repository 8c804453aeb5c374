{{- $engine := .Values.privateReplica }}
{{- if $engine.model }}
{{- $name := print .Release.Name "-private" }}
{{- $labels := dict "partywall/private" .Release.Name | toJson }}
{{- /* DNS may give a pod's address for 30 s after it is told to stop, and the gateways ask every 2 s. */}}
{{- $inDns := 35 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  {{- if .Values.calibration.enabled }}
  # The Job must find one pod, and it must be one with this release's flags.
  replicas: 1
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- else }}
  replicas: {{ $engine.replicas }}
  strategy: {type: RollingUpdate, rollingUpdate: {{ toJson $engine.rollingUpdate }}}
  {{- end }}
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      {{- include "partywall.pod" (list . $engine 2000 0) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $inDns .Values.drainSeconds 15 }}
      containers:
        - name: vllm
          {{- include "partywall.container" (list . $engine.image false) | nindent 10 }}
          command: [vllm, serve]
          args:
            - {{ quote $engine.model }}
            - --host=0.0.0.0
            - --port=8000
            - --scheduler-cls=partywall.vllm.Scheduler
            - --enable-prompt-tokens-details
            - --tensor-parallel-size={{ $engine.gpus }}
            - --shutdown-timeout={{ .Values.drainSeconds }}
            {{- range $engine.args }}
            - {{ kindIs "string" . | ternary . (toJson .) | quote }}
            {{- end }}
          env:
            - {name: PARTYWALL_CONTROL, value: "0.0.0.0:8001"}
            - {{ include "partywall.fromSecret" (list .Values.secret "PARTYWALL_SECRET") }}
            {{- with $engine.tokenSecret }}
            - {{ include "partywall.fromSecret" (list . "HF_TOKEN") }}
            {{- end }}
            {{- range $engine.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: control, containerPort: 8001}
          lifecycle:
            preStop: {sleep: {seconds: {{ $inDns }}}}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          {{- $size := dict "cpu" $engine.cpus "memory" $engine.memory "nvidia.com/gpu" $engine.gpus | toJson }}
          resources: {requests: {{ $size }}, limits: {{ $size }}}
          volumeMounts:
            - {name: cache, mountPath: /home/vllm/.cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache
          {{- with $engine.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  clusterIP: None
  selector: {{ $labels }}
  ports:
    - {name: http, port: 8000}
    - {name: control, port: 8001}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ $labels }}
{{- end }}
