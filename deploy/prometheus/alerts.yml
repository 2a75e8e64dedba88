groups:
  - name: leasegate
    rules:
      - alert: LeasegateDown
        expr: up{job="leasegate"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the scrape's key"

      - alert: LeasegateMissing
        expr: absent(up{job="leasegate"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Prometheus knows of no replica"

      - alert: LeasegateStoreDown
        expr: leasegate_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use its store, so protected calls get retry"

      - alert: LeasegateReceiptsUnwritable
        expr: leasegate_receipts_writable == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot write receipts, so protected calls get retry"

      - alert: LeasegateReceiptsNearlyFull
        expr: leasegate_receipts_bytes / leasegate_receipts_max_bytes > 0.8
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The receipts of {{ $labels.instance }} are past 80% of max_size"

      - alert: LeasegateReceiptsFillingUp
        expr: leasegate_receipts_days_left < 14
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The receipts of {{ $labels.instance }} have room for {{ $value }} more days"

      - alert: LeasegateSinkBehind
        expr: leasegate_sink_lag_seconds > 300 or leasegate_sink_failing == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Sink {{ $labels.sink }} does not get the receipts of {{ $labels.instance }}"

      - alert: LeasegateSinkLostLines
        expr: delta(leasegate_sink_lost_lines[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: "Sink {{ $labels.sink }} will never get some receipts of {{ $labels.instance }}"

      - alert: LeasegateUpstreamFailing
        expr: leasegate_upstream_failing == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.upstream }} fails at {{ $labels.instance }}"

      - alert: LeasegateManyRetries
        expr: |
          sum by (job, upstream) (rate(leasegate_decisions_total{verdict="retry"}[5m]))
            / sum by (job, upstream) (rate(leasegate_decisions_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 5% of the decisions for {{ $labels.upstream }} are retry"

      - alert: LeasegateManyDenials
        expr: sum by (job, upstream) (rate(leasegate_decisions_total{verdict="deny"}[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.upstream }} has more than one denial a second"

      - alert: LeasegateManyBadCredentials
        expr: sum by (job) (rate(leasegate_authentication_failures_total[5m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "More than one authentication a second fails"

      - alert: LeasegateWentOnAfterCancel
        # The counter appears with its first count, which increase() does not see.
        expr: |
          increase(leasegate_went_on_after_cancel_total[15m]) > 0
            or (leasegate_went_on_after_cancel_total unless leasegate_went_on_after_cancel_total offset 15m)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.upstream }} went on after a cancel, with a {{ $labels.with }}"

      - alert: LeasegateApprovalsWaiting
        expr: max by (job) (leasegate_approvals_pending) > 0
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "Calls have been waiting for approval for 30 minutes"

      - alert: LeasegateNotEnforcing
        expr: max by (job, upstream) (leasegate_upstream_observed) == 1
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.upstream }} has been in observe mode for an hour"
