{{- range .Values.engines.models }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "partywall.nameFor" (list $ .) }}
spec:
  clusterIP: None
  selector: {{ merge (dict $.Values.engines.modelLabel .) (include "partywall.engineLabels" $ | fromJson) | toJson }}
  ports:
    - {name: http, port: {{ $.Values.engines.port }}}
{{- end }}
