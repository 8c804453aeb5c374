{{- $store := .Values.store }}
{{- range include "partywall.gateways" . | fromJsonArray }}
{{- if not .existingStore }}
{{- $labels := dict "partywall/store" .name | toJson }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .name }}-store
spec:
  serviceName: {{ .name }}-store
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      {{- include "partywall.pod" (list $ $store 999 999) | nindent 6 }}
      containers:
        - name: valkey
          {{- include "partywall.container" (list $ $store.image true) | nindent 10 }}
          args: [valkey-server, --bind, 0.0.0.0, --dir, /data, --appendonly, "yes", --appendfsync, always,
                 --maxmemory-policy, noeviction, --requirepass, $(PARTYWALL_STORE_PASSWORD)]
          env:
            - {{ include "partywall.fromSecret" (list $.Values.secret "PARTYWALL_STORE_PASSWORD") }}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources: {{ toJson $store.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $store.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $store.storage }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .name }}-store
spec:
  selector: {{ $labels }}
  ports:
    - {name: valkey, port: 6379}
{{- end }}
{{- end }}
