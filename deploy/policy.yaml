serving_isolation_policy:
  caching:
    kv_cache_scope: per_tenant
    cross_tenant_prefix_sharing: false_for_sensitive
  scheduling:
    sensitive_tenants: isolated_batches
    ordering_leak_mitigation: bursts
    window: 5s  # Replace the times with what `partywall calibrate` proposes.
    shared_window: 15s
    lanes: 2
    max_prompt_kb: 4
    max_tokens: 512
  timing:
    pad_to_quantum: sensitive_requests
    speculative_decoding: off_for_sensitive
    first_token: 400ms
    per_prompt_kb: 200ms
    per_token: 50ms
  metering:
    per_tenant_query_quota: enforced
    leakage_budget_bits: defined
backends:
  - {name: main, url: "http://engine:8080", engine: llama.cpp, slots: 4}
tenants:
  - {name: clinic, sensitive: true, keys: [{env: CLINIC_KEY}]}
  - {name: blog, keys: [{env: BLOG_KEY}]}
store: {env: PARTYWALL_STORE}
