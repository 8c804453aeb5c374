format: 1
serving_isolation_policy:
  caching:
    kv_cache_scope: per_tenant
    cross_tenant_prefix_sharing: false_for_sensitive
    show_cache_counters: false
    unsalted_caches: refused_for_sensitive
  scheduling:
    sensitive_tenants: isolated_batches
    ordering_leak_mitigation: true
    window: 5s
    shared_window: 15s
    guard: 100ms
    lanes: 4
    max_queued: 8
    max_prompt_kb: 4
    max_tokens: 64
    max_choices: 1
  timing:
    pad_to_quantum: sensitive_requests
    speculative_decoding: off_for_sensitive
    quantum: 50ms
    first_token: 400ms
    per_prompt_kb: 200ms
    per_token: 50ms
    noise: none
    frame_bytes: 512
    round_frames: 8
    bytes_per_token: 3
  metering:
    per_tenant_query_quota: {requests: 100, tokens: 50000, per: 1d}
    rate_limit: {requests: 60, per: 1m}
    leakage_budget_bits: 500
    leakage_period: 1d
    bits_per_query: 0.5
    overrun_allowance_bits: 2000
  requests: {logprobs: false, remote_media: false}
backends:
  - name: main
    url: "http://main"
    engine: vllm
    models: [simulated]
    speculation: none
    slots: 8
    prefix_cache: true
    timeout: 300s
    check_every: 10m
tenants:
  - {name: clinic, sensitive: true, keys: [{env: CLINIC_KEY, user: reception}]}
  - name: blog
    keys: [{sha256: "6c33f90903375719522378ad6ff99666f57a1a19f79e15363bffdee0637c0e5d"}]
    scheduling: {lanes: 2}
store: store.db
