serving_isolation_policy:
  scheduling:
    sensitive_tenants: shares
    share: 10%
    ordering_leak_mitigation: bursts
backends:
  - name: main
    url: http://engine:8000
    engine: vllm
    control: engine:8001
tenants:
  - {name: clinic, sensitive: true, keys: [{env: CLINIC_KEY}]}
  - {name: blog, keys: [{env: BLOG_KEY}]}
store: /var/lib/partywall/partywall.db
