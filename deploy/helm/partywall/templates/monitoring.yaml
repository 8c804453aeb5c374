{{- if include "partywall.hasPodMonitor" . }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector: {{ include "partywall.gatewaySelector" . }}
  podMetricsEndpoints:
    - {port: admin, path: /metrics}
{{- end }}
