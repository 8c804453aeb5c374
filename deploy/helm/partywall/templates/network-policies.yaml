# A tenant that can reach an engine, the store or the admin port goes round every control.
{{- $gateway := dict "podSelector" (dict "matchLabels" (dict "partywall/gateway" .Release.Name)) }}
{{- $engines := dict "matchLabels" (.Values.engines.labels | default nil | required "engines.labels must select the engines") }}
{{- $monitoring := dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Values.monitoring.namespace)) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-engines
spec:
  podSelector: {{ toJson $engines }}
  policyTypes: [Ingress]
  ingress:
    # An engine's ranks can be in pods of their own.
    - from: [{{ toJson $gateway }}, {podSelector: {{ toJson $engines }}}]
    {{- if .Values.monitoring.scrapesEngines }}
    - from: [{{ toJson $monitoring }}]
      ports: [{port: {{ .Values.engines.port }}}]
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-store
spec:
  podSelector:
    matchLabels: {partywall/store: {{ .Release.Name | quote }}}
  policyTypes: [Ingress]
  ingress:
    - from: [{{ toJson $gateway }}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-gateway
spec:
  podSelector: {{ toJson $gateway.podSelector }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8400}]
    - from: [{{ toJson $monitoring }}]
      ports: [{port: 9400}]
