rule_files: [alerts.yaml]
evaluation_interval: 5m
tests:
  - name: a pass is quiet until it is stale
    interval: 5m
    input_series:
      - {series: 'partywall_audit_verdict{target="llm", verdict="none_detected"}', values: 1+0x800}
      - {series: 'partywall_audit_verdict{target="llm", verdict="leak"}', values: 0+0x800}
      - {series: 'partywall_audit_verdict{target="llm", verdict="inconclusive"}', values: 0+0x800}
      - {series: 'partywall_audit_started_timestamp_seconds{target="llm"}', values: 0+0x800}
    alert_rule_test:
      - {eval_time: 59h, alertname: PartywallAuditLeak}
      - {eval_time: 59h, alertname: PartywallAuditInconclusive}
      - {eval_time: 59h, alertname: PartywallAuditStale}
      - {eval_time: 59h, alertname: PartywallAuditAbsent}
      - eval_time: 61h
        alertname: PartywallAuditStale
        exp_alerts:
          - exp_labels: {target: llm, severity: warning}
            exp_annotations: {summary: The last audit of llm began more than 60 hours ago.}

  - name: a leak and an inconclusive run each alert
    interval: 5m
    input_series:
      - {series: 'partywall_audit_verdict{target="a", verdict="leak"}', values: 1 1}
      - {series: 'partywall_audit_verdict{target="b", verdict="inconclusive"}', values: 1 1}
    alert_rule_test:
      - eval_time: 5m
        alertname: PartywallAuditLeak
        exp_alerts:
          - exp_labels: {target: a, verdict: leak, severity: critical}
            exp_annotations: {summary: The audit of a found a leak. Its report lists the fixes.}
      - eval_time: 5m
        alertname: PartywallAuditInconclusive
        exp_alerts:
          - exp_labels: {target: b, verdict: inconclusive, severity: warning}
            exp_annotations: {summary: The audit of b reached no answer. Its report says why.}

  - name: a result that vanishes alerts after an hour
    interval: 5m
    input_series:
      - {series: 'partywall_audit_started_timestamp_seconds{target="llm"}', values: 0 0 stale}
    alert_rule_test:
      - {eval_time: 30m, alertname: PartywallAuditAbsent}
      - eval_time: 90m
        alertname: PartywallAuditAbsent
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: No audit result is being collected.}
