{{/* Helpers that give a list or a map give it as JSON. */}}

{{- define "partywall.policy" -}}
{{- $policy := required "pass --set-file policy=policy.yaml" .Values.policy | fromYaml }}
{{- if $policy.Error }}{{ fail (print "the policy is not valid YAML: " $policy.Error) }}{{ end }}
{{- if not (and (kindIs "slice" $policy.backends) (kindIs "slice" $policy.tenants)) }}
  {{- fail "the policy needs lists of backends and tenants; `partywall check` finds its mistakes" }}
{{- end }}
{{- toJson $policy }}
{{- end }}

{{/* It takes the root and a tenant's or a model's name, which may hold characters that a Service's may not. */}}
{{- define "partywall.nameFor" -}}
{{ (first .).Release.Name }}-{{ regexReplaceAll "[^a-z0-9]+" (last . | lower) "-" }}
{{- end }}

{{/* The common gateway comes first, and then each tenant's own. */}}
{{- define "partywall.gateways" -}}
{{- if not .Values.privateReplica }}
  {{- fail "this chart's defaults are missing; upgrade with --reset-then-reuse-values in place of --reuse-values" }}
{{- end }}
{{- $all := list (dict "name" .Release.Name "from" .Values.from "existingStore" .Values.store.existing) }}
{{- range .Values.ownGateways }}
  {{- $all = append $all (set (deepCopy .) "name" (include "partywall.nameFor" (list $ .tenant))) }}
{{- end }}
{{- toJson $all }}
{{- end }}

{{- define "partywall.gatewaySelector" -}}
{{- $names := list }}
{{- range include "partywall.gateways" . | fromJsonArray }}{{ $names = append $names .name }}{{ end -}}
{matchExpressions: [{key: partywall/gateway, operator: In, values: {{ toJson $names }}}]}
{{- end }}

{{/*
It takes the root and a gateway. Each gateway has the whole policy, since all must give the engine the same shares.
But it has only its own tenants' keys: a tenant that could use two stores would have two budgets.
*/}}
{{- define "partywall.policyFor" -}}
{{- $root := first . }}{{ $gateway := last . }}
{{- if $root.Values.ownGateways }}
  {{- $policy := include "partywall.policy" $root | fromJson }}
  {{- $owners := dict }}
  {{- range $root.Values.ownGateways }}{{ $_ := set $owners .tenant .tenant }}{{ end }}
  {{- range $policy.tenants }}
    {{- if ne (get $owners (toString .name)) (get $gateway "tenant") }}{{ $_ := set . "keys" list }}{{ end }}
  {{- end }}
  {{- toPrettyJson $policy }}
{{- else }}
  {{- $root.Values.policy }}
{{- end }}
{{- end }}

{{/* These are the policy's secrets, each as "env:NAME" or "file:PATH". */}}
{{- define "partywall.secrets" -}}
{{- $found := list }}
{{- range regexFindAll `"(env|file)":"[^"]*"` (include "partywall.policy" .) -1 }}
  {{- $found = append $found (replace `"` "" .) }}
{{- end }}
{{- $found | uniq | sortAlpha | toJson }}
{{- end }}

{{- define "partywall.engineLabels" -}}
{{- $labels := dict }}
{{- range $key, $value := .Values.engines.labels }}
  {{- if not (kindIs "invalid" $value) }}{{ $_ := set $labels $key (toString $value) }}{{ end }}
{{- end }}
{{- toJson $labels }}
{{- end }}

{{- define "partywall.hasPodMonitor" -}}
{{- $wanted := toString .Values.monitoring.podMonitor }}
{{- if or (eq $wanted "true") (and (eq $wanted "auto") (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor")) }}true{{ end }}
{{- end }}

{{/* It takes the root, the values that place the pod, and the numbers of the image's user and group. */}}
{{- define "partywall.pod" -}}
{{- $root := index . 0 -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ index . 2 }}
  runAsGroup: {{ index . 3 }}
  fsGroup: {{ index . 3 }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick (index . 1) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* It takes the root, the image, and whether the image's files are read-only. */}}
{{- define "partywall.container" -}}
image: {{ index . 1 | quote }}
imagePullPolicy: {{ (first .).Values.imagePullPolicy }}
securityContext:
  readOnlyRootFilesystem: {{ last . }}
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* It takes the Secret's name and an entry's. A pod does not start without that entry. */}}
{{- define "partywall.fromSecret" -}}
{name: {{ last . }}, valueFrom: {secretKeyRef: {name: {{ first . | quote }}, key: {{ last . }}}}}
{{- end }}

{{/* A pod that stops gets 5 s to leave its Service, the time for its replies, and 10 s to exit. */}}
{{- define "partywall.gatewayGrace" -}}
{{ add 5 .Values.drainSeconds 10 }}
{{- end }}
