apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-store
spec:
  serviceName: {{ .Release.Name }}-store
  selector:
    matchLabels: {partywall/store: {{ .Release.Name | quote }}}
  template:
    metadata:
      labels: {partywall/store: {{ .Release.Name | quote }}}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: {{ .Values.store.image | quote }}
          args: [valkey-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
          readinessProbe:
            tcpSocket: {port: 6379}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ .Values.store.storage }}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-store
spec:
  selector: {partywall/store: {{ .Release.Name | quote }}}
  ports:
    - {name: valkey, port: 6379}
