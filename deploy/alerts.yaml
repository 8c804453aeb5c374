groups:
  - name: partywall
    rules:
      - alert: PartywallDown
        expr: absent(partywall_ready) or (up == 0 and on (job, instance) last_over_time(partywall_ready[1h]))
        for: 2m
        annotations: {summary: A gateway does not answer scrapes.}
      - alert: PartywallNotReady
        expr: partywall_ready == 0 or partywall_store_up == 0
        for: 2m
        annotations: {summary: The gateway is refusing requests. Its log says why.}
      - alert: PartywallRouteClosed
        expr: partywall_route_open == 0 and max_over_time(partywall_route_open[1d]) == 1
        for: 2m
        annotations: {summary: "{{ $labels.route }} on {{ $labels.backend }} is down, or failed its isolation check."}
      - alert: PartywallBackendClosed
        expr: max by (job, instance, backend) (partywall_route_open) == 0
        for: 10m
        annotations: {summary: "{{ $labels.backend }} has no open route. It is down, or has not passed its isolation check."}
      - alert: PartywallRouteUnproved
        expr: time() - partywall_route_passed_timestamp_seconds > 3600
        annotations: {summary: "{{ $labels.route }} on {{ $labels.backend }} is open, but has passed no check for an hour."}
      - alert: PartywallReloadFailed
        expr: partywall_reload_failed == 1
        annotations: {summary: The policy on disk is not the one in force. The log says why.}
      - alert: PartywallShareStopped
        expr: partywall_share_in_force == 0
        for: 2m
        annotations: {summary: "{{ $labels.share }} is refused on {{ $labels.backend }}. The log's shares_stopped says why."}
      - alert: PartywallEngineLags
        expr: min_over_time(partywall_engine_lag_seconds[2m]) > 1 or min_over_time(partywall_engine_pace[10m]) > 1
        annotations: {summary: "{{ $labels.backend }} is slower than it was calibrated. Run partywall calibrate."}
      - alert: PartywallBackingOff
        expr: partywall_backoff > 4
        annotations: {summary: "{{ $labels.backend }} has had many events of the kind {{ $labels.source }}, so its tenants wait longer."}
      - alert: PartywallQuotaLow
        expr: partywall_quota_remaining{kind!="rate"} < 0.2 * partywall_quota_limit
        annotations: {summary: "{{ $labels.tenant }} has used 80% of its quota of {{ $labels.kind }}."}
      - alert: PartywallDeadlinesTooTight
        expr: sum(rate(partywall_slips_total[30m])) > 0.01 * sum(rate(partywall_requests_total[30m]))
        for: 15m
        annotations: {summary: Over 1% of replies slip. Run partywall calibrate.}
      - alert: PartywallWindowsOverrun
        expr: increase(partywall_overruns_total[1h]) > 3
        annotations: {summary: "{{ $labels.backend }} closes when its overrun allowance is spent."}
      - alert: PartywallPaddingLate
        expr: increase(partywall_late_padded_replies_total[1h]) > 3
        annotations: {summary: "A watcher can see that replies to {{ $labels.tenant }} ran late."}
      - alert: PartywallBudgetLow
        expr: partywall_budget_remaining_bits < 0.2 * partywall_budget_bits
        annotations: {summary: "{{ $labels.tenant }} has used 80% of its leakage budget ({{ $labels.basis }})."}
      - alert: PartywallProbing
        expr: increase(partywall_probing_signals_total[10m]) > 2
        annotations: {summary: "{{ $labels.tenant }} sends many near-identical prompts with tiny outputs."}
