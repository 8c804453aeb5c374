{{- /* A tenant that can reach an engine, a store or an admin port goes round every control. */}}
{{- $monitoring := dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Values.monitoring.namespace)) }}
{{- $guarded := list }}
{{- with include "partywall.engineLabels" . | fromJson }}
  {{- $guarded = append $guarded (dict "name" "engines" "labels" . "port" $.Values.engines.port) }}
{{- end }}
{{- if .Values.privateReplica.model }}
  {{- $guarded = append $guarded (dict "name" "private" "labels" (dict "partywall/private" .Release.Name) "port" 8000) }}
{{- end }}
{{- range $guarded }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ .name }}
spec:
  podSelector: {matchLabels: {{ toJson .labels }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {{ include "partywall.gatewaySelector" $ }}
        {{- if $.Values.calibration.enabled }}
        - podSelector: {matchLabels: {partywall/calibration: {{ quote $.Release.Name }}}}
        {{- end }}
        {{- if eq .name "engines" }}
        # An engine's ranks can be in pods of their own.
        - podSelector: {matchLabels: {{ toJson .labels }}}
        {{- end }}
    {{- if $.Values.monitoring.scrapesEngines }}
    - from: [{{ toJson $monitoring }}]
      ports: [{port: {{ .port }}}]
    {{- end }}
{{- end }}
{{- range include "partywall.gateways" . | fromJsonArray }}
{{- $gateway := dict "matchLabels" (dict "partywall/gateway" .name) | toJson }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .name }}-gateway
spec:
  podSelector: {{ $gateway }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8400}]
      {{- with .from }}
      from: {{ toJson . }}
      {{- end }}
    - from: [{{ toJson $monitoring }}]
      ports: [{port: 9400}]
{{- if not .existingStore }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .name }}-store
spec:
  podSelector: {matchLabels: {partywall/store: {{ quote .name }}}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {{ $gateway }}}]
      ports: [{port: 6379}]
{{- end }}
{{- end }}
