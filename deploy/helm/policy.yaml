# For the release `partywall`. Run `partywall calibrate --write` against one private replica before you install it.
serving_isolation_policy:
  scheduling: {sensitive_tenants: shares, share: 20%, ordering_leak_mitigation: bursts}
  metering: {when_spent: alert}
backends:
  - {name: stock, url: "http://partywall-stock:8000", engine: vllm, discover: dns}
  - {name: private, url: "http://partywall-private:8000", engine: vllm, discover: dns, control: "partywall-private:8001"}
tenants:
  - {name: clinic, sensitive: true, backends: [private], keys: [{env: CLINIC_KEY}]}
  - {name: blog, keys: [{env: BLOG_KEY}]}
store: {env: PARTYWALL_STORE}
