# For the release `partywall`: three sensitive teams share the private replica, and the others use the stock ones.
# The chart's calibration Job adds `ticks` to the private backend.
serving_isolation_policy:
  scheduling: {sensitive_tenants: shares, share: 20%}
  metering: {when_spent: alert}
backends:
  - name: stock
    url: http://partywall-stock:8000
    engine: vllm
    discover: dns
  - name: private
    url: http://partywall-private:8000
    engine: vllm
    discover: dns
    control: partywall-private:8001
    tenants: [clinic, legal, payroll]
tenants:
  - {name: clinic, sensitive: true, keys: [{file: /etc/partywall-secret/CLINIC_KEY}]}
  - {name: legal, sensitive: true, keys: [{file: /etc/partywall-secret/LEGAL_KEY}]}
  - {name: payroll, sensitive: true, keys: [{file: /etc/partywall-secret/PAYROLL_KEY}]}
  - {name: blog, keys: [{file: /etc/partywall-secret/BLOG_KEY}]}
store: {env: PARTYWALL_STORE}
