serving_isolation_policy:
  scheduling:
    sensitive_tenants: shares
    share: 25%
    ordering_leak_mitigation: bursts
  metering:
    per_tenant_query_quota:
      requests: 10
backends:
  - name: main
    url: http://127.0.0.1:8000
    engine: vllm
    control: 127.0.0.1:8001
    canary_kb: 1
    ticks:
      hold: 200ms
      relay: 100ms
      allowance: 150ms
      spacing: 0.5ms
      chunk_spacing: 0.2ms
      allowance_per_kb: 1ms
      grammar_allowance: 20ms
      step:
        base_ms: 2.6
        token_ms: 0.052
        sequence_ms: 0.31
      kv_tokens: 65536
tenants:
  - name: clinic
    sensitive: true
    keys:
      - sha256: 2a3bfe295a591e54cc7811ee04f78e4791deaa5fd257d8d2000653b3cac408f9
  - name: blog
    keys:
      - sha256: 6c33f90903375719522378ad6ff99666f57a1a19f79e15363bffdee0637c0e5d
