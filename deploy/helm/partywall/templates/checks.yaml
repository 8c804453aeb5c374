{{- /* This file renders nothing. It stops an install that would not work, or would leave a way round the gateway. */}}
{{- $policy := include "partywall.policy" . | fromJson }}
{{- $engines := .Values.engines }}
{{- $labels := include "partywall.engineLabels" . | fromJson }}
{{- $gateways := include "partywall.gateways" . | fromJsonArray }}
{{- $private := print .Release.Name "-private" }}

{{- /* The engines' Services, with their ports. */}}
{{- $ports := dict }}
{{- $names := list }}
{{- if and $engines.models (not $labels) }}
  {{- fail "engines.labels must select the engines' pods, such as {helm-release-name: vllm} for production-stack" }}
{{- end }}
{{- if and $labels (not $engines.models) }}
  {{- fail "engines.models must list the values that the engines' pods have for the label in engines.modelLabel" }}
{{- end }}
{{- range $engines.models }}
  {{- if ne . (get $labels $engines.modelLabel | default .) }}
    {{- fail (printf "engines.labels sets %s to another value than %s, so that model's pods would not be guarded" $engines.modelLabel .) }}
  {{- end }}
  {{- $names = append $names (include "partywall.nameFor" (list $ .)) }}
  {{- $_ := set $ports (last $names) (int $engines.port) }}
{{- end }}
{{- if .Values.privateReplica.model }}
  {{- $names = append $names $private }}
  {{- $_ := set $ports $private 8000 }}
  {{- $least := mul 2 (add 2 .Values.privateReplica.gpus) }}
  {{- if lt (int .Values.privateReplica.cpus) $least }}
    {{- fail (printf "privateReplica.cpus must be %d or more: vLLM's API server, its scheduler and each GPU need a core of two threads" $least) }}
  {{- end }}
{{- end }}

{{- $stores := list }}
{{- range $gateways }}
  {{- $names = concat $names (list .name (print .name "-store")) }}
  {{- with .existingStore }}
    {{- if not (regexMatch `^(redis|valkey)s?://[^:@/]*(@[^@]+|[^@]*)$` .) }}
      {{- fail "an existing store must be a redis:// or rediss:// URL, with its password in the Secret's PARTYWALL_STORE_PASSWORD" }}
    {{- end }}
    {{- if has . $stores }}{{ fail (printf "two gateways have the store %s, so their tenants could time each other there" .) }}{{ end }}
    {{- $stores = append $stores . }}
  {{- end }}
{{- end }}
{{- range $names }}
  {{- if ne (len (without $names .)) (sub (len $names) 1) }}
    {{- fail (printf "two Services would be named %s; rename a model or a tenant" .) }}
  {{- end }}
  {{- if gt (len .) (ternary 52 63 (hasSuffix "-store" .)) }}
    {{- fail (printf "the name %s is too long for Kubernetes; shorten the release's name" .) }}
  {{- end }}
{{- end }}

{{- /* The policy. */}}
{{- if ne (toJson $policy.store) `{"env":"PARTYWALL_STORE"}` }}
  {{- fail "the policy must have `store: {env: PARTYWALL_STORE}`; to use a store of your own, set store.existing" }}
{{- end }}
{{- range $policy.backends }}
  {{- $host := (urlParse (toString .url)).host }}
  {{- $service := regexReplaceAll (printf `(\.%s(\.svc(\.[a-z0-9.-]*)?)?)?(:\d+)?$` $.Release.Namespace) $host "" }}
  {{- if hasKey $ports $service }}
    {{- if not (hasSuffix (printf ":%d" (get $ports $service)) $host) }}
      {{- fail (printf "the URL of the backend %v must have the port %d" .name (get $ports $service)) }}
    {{- end }}
    {{- if and (eq $service $private) $.Values.privateReplica.model (ne (toString .control) (replace ":8000" ":8001" $host)) }}
      {{- fail (printf "the backend %v is the private replica, so it needs `control: \"%s\"`" .name (replace ":8000" ":8001" $host)) }}
    {{- end }}
    {{- if and .control (not .discover) }}
      {{- fail (printf "the backend %v needs `discover: dns`, since a rollout gives its name two addresses" .name) }}
    {{- end }}
  {{- else if not (has (toString .name) $engines.elsewhere) }}
    {{- fail (printf "no network policy would guard the backend %v, because %s is not among this chart's Services for engines, %v. Set engines.labels and engines.models or privateReplica.model, or list the backend in engines.elsewhere" .name $service (keys $ports | sortAlpha)) }}
  {{- end }}
  {{- if and .control (not .ticks) (not $.Values.calibration.enabled) }}
    {{- fail (printf "the backend %v has no `ticks` yet; pass --set calibration.enabled=true, and then use the policy that the Job prints" .name) }}
  {{- end }}
{{- end }}

{{- /* Gateways with different stores can share only engines on which they hold no slots or turns. */}}
{{- if .Values.ownGateways }}
  {{- if $policy.identity }}
    {{- fail "ownGateways needs tenants that are known by keys alone: `identity` would let each of them into every gateway" }}
  {{- end }}
  {{- $rules := $policy.serving_isolation_policy | default dict }}
  {{- $sensitive := list }}
  {{- range $policy.tenants }}
    {{- if not (kindIs "string" .name) }}{{ fail (printf "Helm does not read the tenant's name %v as text; put it in quotes" .name) }}{{ end }}
    {{- $way := dig "scheduling" "sensitive_tenants" (dig "scheduling" "sensitive_tenants" "" $rules) . }}
    {{- if and .sensitive (ne (toString $way) "shares") }}
      {{- fail (printf "ownGateways needs `sensitive_tenants: shares`, which %s does not have" .name) }}
    {{- end }}
    {{- if .sensitive }}{{ $sensitive = append $sensitive .name }}{{ end }}
  {{- end }}
  {{- range $policy.backends }}
    {{- if ne (toString .engine) "vllm" }}{{ fail (printf "ownGateways needs vLLM, which the backend %v is not" .name) }}{{ end }}
  {{- end }}
  {{- range .Values.ownGateways }}
    {{- if not (has .tenant $sensitive) }}
      {{- fail (printf "ownGateways names %s, but the policy's sensitive tenants are %v" .tenant $sensitive) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $entries := list "PARTYWALL_SECRET" }}
{{- if lt (len $stores) (len $gateways) }}{{ $entries = append $entries "PARTYWALL_STORE_PASSWORD" }}{{ end }}
{{- range without (include "partywall.secrets" . | fromJsonArray) "env:PARTYWALL_STORE" }}
  {{- if not (regexMatch `^(env:|file:/etc/partywall-secret/)[^/]+$` .) }}
    {{- fail (printf "the policy reads %s, but the Secret's entries are mounted in /etc/partywall-secret" (trimPrefix "file:" .)) }}
  {{- end }}
  {{- $entries = append $entries (trimPrefix "env:" . | base) }}
{{- end }}

{{- /* The rest asks the cluster. Under `helm template` there is none, and `lookup` gives nothing. */}}
{{- with lookup "v1" "Secret" .Release.Namespace .Values.secret }}
  {{- $data := .data | default dict }}
  {{- range $entries }}
    {{- if not (get $data .) }}{{ fail (printf "the Secret %s needs the entry %s" $.Values.secret .) }}{{ end }}
  {{- end }}
{{- end }}
{{- if and $engines.models (not $engines.mayBeAbsent) }}
  {{- with $pods := lookup "v1" "Pod" .Release.Namespace "" }}
    {{- range $engines.models }}
      {{- $wanted := merge (dict $engines.modelLabel .) $labels }}
      {{- $isFound := false }}
      {{- range $pods.items }}
        {{- $own := .metadata.labels | default dict }}
        {{- $isFound = or $isFound (deepEqual $own (merge dict $wanted $own)) }}
      {{- end }}
      {{- if not $isFound }}
        {{- fail (printf "no pod in the namespace %s has the labels %s. Correct engines.labels, engines.modelLabel and engines.models, or set engines.mayBeAbsent" $.Release.Namespace (toJson $wanted)) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
