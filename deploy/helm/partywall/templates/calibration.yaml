{{- if .Values.calibration.enabled }}
{{- $labels := dict "partywall/calibration" .Release.Name | toJson }}
{{- $urls := list }}
{{- range (include "partywall.policy" . | fromJson).backends }}
  {{- if .control }}{{ $urls = append $urls .url }}{{ end }}
{{- end }}
{{- $image := include "partywall.container" (list . .Values.image true) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-calibration
data:
  policy.yaml: {{ quote .Values.policy }}
  prepare.py: |
    """Wait until the gateways have stopped and the engines answer. Then copy the policy to where it can be edited."""
    import shutil, sys, time, urllib.request

    source, target, seconds, *engines = sys.argv[1:]
    time.sleep(int(seconds))
    while engines:
        try:
            urllib.request.urlopen(engines[0].rstrip("/").removesuffix("/v1") + "/health", timeout=5).close()
            del engines[0]
        except OSError as error:
            print(f"waiting for {engines[0]}: {error}", flush=True)
            time.sleep(2)
    shutil.copyfile(source, target)
---
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be edited or run again, so each revision has its own.
  name: {{ .Release.Name }}-calibration-{{ .Release.Revision }}
  labels: {{ $labels }}
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 3600
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      {{- include "partywall.pod" (list . .Values 10001 10001) | nindent 6 }}
      restartPolicy: Never
      initContainers:
        - name: prepare
          {{- $image | nindent 10 }}
          command: [python, /etc/partywall/prepare.py, /etc/partywall/policy.yaml, /calibrated/policy.yaml]
          args: {{ prepend $urls (ternary (include "partywall.gatewayGrace" .) "0" .Release.IsUpgrade) | toJson }}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: policy, mountPath: /etc/partywall, readOnly: true}
            - {name: calibrated, mountPath: /calibrated}
        - name: calibrate
          {{- $image | nindent 10 }}
          args: {{ concat (list "calibrate" "/calibrated/policy.yaml" "--write" "--authorized") (toStrings .Values.calibration.args) | toJson }}
          envFrom:
            - secretRef: {name: {{ quote .Values.secret }}}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: secret, mountPath: /etc/partywall-secret, readOnly: true}
            - {name: calibrated, mountPath: /calibrated}
      containers:
        # Its log is the calibrated policy, and nothing else.
        - name: policy
          {{- $image | nindent 10 }}
          command: [cat, /calibrated/policy.yaml]
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: calibrated, mountPath: /calibrated, readOnly: true}
      volumes:
        - name: policy
          configMap: {name: {{ .Release.Name }}-calibration}
        - name: secret
          secret: {secretName: {{ quote .Values.secret }}}
        - name: calibrated
          emptyDir: {}
{{- end }}
