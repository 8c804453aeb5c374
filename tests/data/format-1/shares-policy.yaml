serving_isolation_policy:
  scheduling: {sensitive_tenants: shares, share: 25%}
  metering:
    per_tenant_query_quota: {requests: 100, tokens: 50000, per: 1d}
    rate_limit: {requests: 60, per: 1h}
backends:
  - name: main
    url: "http://127.0.0.1:21300"
    engine: vllm
    control: "127.0.0.1:21300"
    canary_kb: 1
    ticks:
      tick: 24ms
      hold: 333ms
      allowance: 23ms
      allowance_per_kb: 0.015ms
      grammar_allowance: 21ms
      step:
        base_ms: 2.442
        floor_ms: 0.0
        token_ms: 0.04637
        sequence_ms: 0.3202
        context_ms: 0.0
        attention_ms: 0.0004043
      kv_tokens: 65536
      context_tokens: 8192
      sequences: 64
      step_tokens: 2048
      margin: 1.052
tenants:
  - name: clinic
    sensitive: true
    keys: [{sha256: "2a3bfe295a591e54cc7811ee04f78e4791deaa5fd257d8d2000653b3cac408f9"}]
  - name: blog
    keys: [{sha256: "6c33f90903375719522378ad6ff99666f57a1a19f79e15363bffdee0637c0e5d"}]
store: store.db
