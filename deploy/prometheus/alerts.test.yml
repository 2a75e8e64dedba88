# For `promtool test rules`. Each alert is quiet at one time and fires at another. Instance b and
# upstream crm never fire.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - series: up{job="leasegate",instance="a"}
        values: 0x5
      - series: up{job="leasegate",instance="b"}
        values: 1x5
    alert_rule_test:
      - { alertname: LeasegateDown, eval_time: 1m, exp_alerts: [] }
      - alertname: LeasegateDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, job: leasegate, instance: a }
            exp_annotations: { summary: "a does not answer, or refuses the scrape's key" }

  - interval: 1m
    input_series:
      - series: up{job="leasegate",instance="a"}
        values: 1x9 stale
    alert_rule_test:
      - { alertname: LeasegateMissing, eval_time: 9m, exp_alerts: [] }
      - alertname: LeasegateMissing
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: critical, job: leasegate }
            exp_annotations: { summary: "Prometheus knows of no replica" }

  - interval: 1m
    input_series:
      - series: leasegate_store_up{job="leasegate",instance="a"}
        values: 1 0x5
      - series: leasegate_store_up{job="leasegate",instance="b"}
        values: 1x6
    alert_rule_test:
      - { alertname: LeasegateStoreDown, eval_time: 1m, exp_alerts: [] }
      - alertname: LeasegateStoreDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, job: leasegate, instance: a }
            exp_annotations: { summary: "a cannot use its store, so protected calls get retry" }

  - interval: 1m
    input_series:
      - series: leasegate_receipts_writable{job="leasegate",instance="a"}
        values: 1 0x5
      - series: leasegate_receipts_writable{job="leasegate",instance="b"}
        values: 1x6
    alert_rule_test:
      - { alertname: LeasegateReceiptsUnwritable, eval_time: 1m, exp_alerts: [] }
      - alertname: LeasegateReceiptsUnwritable
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, job: leasegate, instance: a }
            exp_annotations: { summary: "a cannot write receipts, so protected calls get retry" }

  - interval: 1m
    input_series:
      - series: leasegate_receipts_bytes{job="leasegate",instance="a"}
        values: 81x20
      - series: leasegate_receipts_max_bytes{job="leasegate",instance="a"}
        values: 100x20
      - series: leasegate_receipts_bytes{job="leasegate",instance="b"}
        values: 79x20
      - series: leasegate_receipts_max_bytes{job="leasegate",instance="b"}
        values: 100x20
    alert_rule_test:
      - { alertname: LeasegateReceiptsNearlyFull, eval_time: 14m, exp_alerts: [] }
      - alertname: LeasegateReceiptsNearlyFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, job: leasegate, instance: a }
            exp_annotations: { summary: "The receipts of a are past 80% of max_size" }

  - interval: 1m
    input_series:
      - series: leasegate_receipts_days_left{job="leasegate",instance="a"}
        values: 13x65
      - series: leasegate_receipts_days_left{job="leasegate",instance="b"}
        values: 14x65
    alert_rule_test:
      - { alertname: LeasegateReceiptsFillingUp, eval_time: 59m, exp_alerts: [] }
      - alertname: LeasegateReceiptsFillingUp
        eval_time: 61m
        exp_alerts:
          - exp_labels: { severity: warning, job: leasegate, instance: a }
            exp_annotations: { summary: "The receipts of a have room for 13 more days" }

  - interval: 1m
    input_series:
      - series: leasegate_upstream_failing{job="leasegate",instance="a",upstream="docs"}
        values: 1x9
      - series: leasegate_upstream_failing{job="leasegate",instance="b",upstream="docs"}
        values: 1 1 0x7
    alert_rule_test:
      - { alertname: LeasegateUpstreamFailing, eval_time: 4m, exp_alerts: [] }
      - alertname: LeasegateUpstreamFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, job: leasegate, instance: a, upstream: docs }
            exp_annotations: { summary: "docs fails at a" }

  - interval: 1m
    input_series:
      - series: leasegate_decisions_total{job="leasegate",upstream="docs",verdict="retry"}
        values: 0+6x20
      - series: leasegate_decisions_total{job="leasegate",upstream="docs",verdict="allow"}
        values: 0+94x20
      - series: leasegate_decisions_total{job="leasegate",upstream="crm",verdict="retry"}
        values: 0+4x20
      - series: leasegate_decisions_total{job="leasegate",upstream="crm",verdict="allow"}
        values: 0+96x20
    alert_rule_test:
      - { alertname: LeasegateManyRetries, eval_time: 9m, exp_alerts: [] }
      - alertname: LeasegateManyRetries
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, job: leasegate, upstream: docs }
            exp_annotations: { summary: "Over 5% of the decisions for docs are retry" }

  - interval: 1m
    input_series:
      - series: leasegate_decisions_total{job="leasegate",upstream="docs",verdict="deny"}
        values: 0+70x20
      - series: leasegate_decisions_total{job="leasegate",upstream="crm",verdict="deny"}
        values: 0+50x20
      - series: leasegate_decisions_total{job="leasegate",upstream="crm",verdict="allow"}
        values: 0+900x20
    alert_rule_test:
      - { alertname: LeasegateManyDenials, eval_time: 9m, exp_alerts: [] }
      - alertname: LeasegateManyDenials
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, job: leasegate, upstream: docs }
            exp_annotations: { summary: "docs has more than one denial a second" }

  - interval: 1m
    input_series:
      - series: leasegate_authentication_failures_total{job="leasegate",instance="a"}
        values: 0+40x40
      - series: leasegate_authentication_failures_total{job="leasegate",instance="b"}
        values: 0x20 40+40x19
    alert_rule_test:
      - { alertname: LeasegateManyBadCredentials, eval_time: 20m, exp_alerts: [] }
      - alertname: LeasegateManyBadCredentials
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, job: leasegate }
            exp_annotations: { summary: "More than one authentication a second fails" }

  - interval: 1m
    input_series:
      - series: leasegate_went_on_after_cancel_total{job="leasegate",instance="a",upstream="docs",with="commit"}
        values: _x5 1x34 2x9
    alert_rule_test:
      - { alertname: LeasegateWentOnAfterCancel, eval_time: 4m, exp_alerts: [] }
      - alertname: LeasegateWentOnAfterCancel
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, job: leasegate, instance: a, upstream: docs, with: commit }
            exp_annotations: { summary: "docs went on after a cancel, with a commit" }
      - { alertname: LeasegateWentOnAfterCancel, eval_time: 30m, exp_alerts: [] }
      - alertname: LeasegateWentOnAfterCancel
        eval_time: 42m
        exp_alerts:
          - exp_labels: { severity: warning, job: leasegate, instance: a, upstream: docs, with: commit }
            exp_annotations: { summary: "docs went on after a cancel, with a commit" }

  - interval: 1m
    input_series:
      - series: leasegate_approvals_pending{job="leasegate",instance="a"}
        values: 1x19 0 2x39
    alert_rule_test:
      - { alertname: LeasegateApprovalsWaiting, eval_time: 35m, exp_alerts: [] }
      - alertname: LeasegateApprovalsWaiting
        eval_time: 55m
        exp_alerts:
          - exp_labels: { severity: info, job: leasegate }
            exp_annotations: { summary: "Calls have been waiting for approval for 30 minutes" }

  - interval: 1m
    input_series:
      - series: leasegate_upstream_observed{job="leasegate",instance="a",upstream="docs"}
        values: 1x65
      - series: leasegate_upstream_observed{job="leasegate",instance="a",upstream="crm"}
        values: 0x65
    alert_rule_test:
      - { alertname: LeasegateNotEnforcing, eval_time: 59m, exp_alerts: [] }
      - alertname: LeasegateNotEnforcing
        eval_time: 61m
        exp_alerts:
          - exp_labels: { severity: info, job: leasegate, upstream: docs }
            exp_annotations: { summary: "docs has been in observe mode for an hour" }

  - interval: 1m
    input_series:
      - series: leasegate_sink_failing{job="leasegate",instance="a",sink="down"}
        values: 0 1x10
      - series: leasegate_sink_lag_seconds{job="leasegate",instance="a",sink="slow"}
        values: 0 400x10
      - series: leasegate_sink_lag_seconds{job="leasegate",instance="b",sink="slow"}
        values: 2x11
    alert_rule_test:
      - { alertname: LeasegateSinkBehind, eval_time: 4m, exp_alerts: [] }
      - alertname: LeasegateSinkBehind
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, job: leasegate, instance: a, sink: down }
            exp_annotations: { summary: "Sink down does not get the receipts of a" }
          - exp_labels: { severity: warning, job: leasegate, instance: a, sink: slow }
            exp_annotations: { summary: "Sink slow does not get the receipts of a" }

  - interval: 1m
    input_series:
      - series: leasegate_sink_lost_lines{job="leasegate",instance="a",sink="siem"}
        values: 0x4 70x5
      - series: leasegate_sink_lost_lines{job="leasegate",instance="b",sink="siem"}
        values: 9x10
    alert_rule_test:
      - { alertname: LeasegateSinkLostLines, eval_time: 4m, exp_alerts: [] }
      - alertname: LeasegateSinkLostLines
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical, job: leasegate, instance: a, sink: siem }
            exp_annotations: { summary: "Sink siem will never get some receipts of a" }
