# Prometheus rules for report.prom. To test them: promtool test rules alerts.test.yaml
groups:
  - name: partywall-audit
    rules:
      - alert: PartywallAuditLeak
        expr: partywall_audit_verdict{verdict="leak"} == 1
        labels: {severity: critical}
        annotations: {summary: "The audit of {{ $labels.target }} found a leak. Its report lists the fixes."}
      - alert: PartywallAuditInconclusive
        expr: partywall_audit_verdict{verdict="inconclusive"} == 1
        labels: {severity: warning}
        annotations: {summary: "The audit of {{ $labels.target }} reached no answer. Its report says why."}
      - alert: PartywallAuditStale
        # A daily audit may miss one run.
        expr: time() - partywall_audit_started_timestamp_seconds > 60 * 3600
        labels: {severity: warning}
        annotations: {summary: "The last audit of {{ $labels.target }} began more than 60 hours ago."}
      - alert: PartywallAuditAbsent
        # With several endpoints, write one such rule for each, with {target="..."}.
        expr: absent(partywall_audit_started_timestamp_seconds)
        for: 1h
        labels: {severity: warning}
        annotations: {summary: No audit result is being collected.}
