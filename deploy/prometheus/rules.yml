# Each alert has a section of the same name in docs/runbook.md. `promtool test rules rules_test.yml` tests them.
# `max` lets two exporters overlap during a deploy. `namespace` keeps fleets apart where it is a target label.
groups:
  - name: headrace
    rules:
      - record: lane:headrace_backlog:sum
        expr: >-
          sum by (namespace, lane) (
            max by (namespace, lane, partition) (headrace_lag) or max by (namespace, lane) (headrace_due)
          )

      - alert: HeadraceBacklogGrowing
        expr: lane:headrace_backlog:sum > 1000 and deriv(lane:headrace_backlog:sum[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "LAG plus DUE of {{ $labels.lane }} keeps growing"
          runbook: docs/runbook.md#headracebackloggrowing

      # Five days, of the seven that topics keep.
      - alert: HeadraceBacklogNearRetention
        expr: max by (namespace, lane) (headrace_oldest_message_seconds) > 5 * 86400
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Kafka will soon delete unread messages of {{ $labels.lane }}"
          runbook: docs/runbook.md#headracebacklognearretention

      # Lanes for triggers matter only to an app that has some, which their backlog reveals.
      - alert: HeadraceGroupEmpty
        expr: >-
          max by (namespace, lane) (headrace_group_members{lane=~"WorkFlow.*"}) == 0
          or (max by (namespace, lane) (headrace_group_members) == 0 and lane:headrace_backlog:sum > 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker reads {{ $labels.lane }}"
          runbook: docs/runbook.md#headracegroupempty

      - alert: HeadraceHeldRunsAgeing
        expr: max by (namespace, reason) (headrace_oldest_held_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Runs have been held ({{ $labels.reason }}) for over an hour"
          runbook: docs/runbook.md#headraceheldrunsageing

      # A rolling deploy parks runs for a while.
      - alert: HeadraceRunsParked
        expr: max by (namespace) (headrace_parked) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Runs are parked for missing or changed code
          runbook: docs/runbook.md#headracerunsparked

      - alert: HeadraceDeadLetters
        expr: max by (namespace) (increase(headrace_dead_letter_records_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Dead letters were written
          runbook: docs/runbook.md#headracedeadletters

      # The series first appears with the value 1, which `increase` alone would miss.
      - alert: HeadraceDeliveryCapReached
        expr: >-
          count by (namespace) (
            increase(headrace_dead_letters_total{code="MAX_DELIVERIES_EXCEEDED"}[15m]) > 0
            or (
              headrace_dead_letters_total{code="MAX_DELIVERIES_EXCEEDED"} > 0
              unless last_over_time(headrace_dead_letters_total[1h] offset 15m)
            )
          )
        labels: {severity: critical}
        annotations:
          summary: A run killed its process until the delivery cap ended it
          runbook: docs/runbook.md#headracedeliverycapreached

      # The exporter sees a loss until a worker moves past it, which may be before that worker's first scrape.
      - alert: HeadraceMessagesLost
        expr: >-
          count by (namespace, lane) (
            headrace_lost > 0
            or increase(headrace_messages_lost_total[1h]) > 0
            or (headrace_messages_lost_total > 0 unless last_over_time(headrace_messages_lost_total[1h] offset 1h))
          )
        labels: {severity: critical}
        annotations:
          summary: "Kafka deleted unread messages of {{ $labels.lane }}"
          runbook: docs/runbook.md#headracemessageslost

      - alert: HeadraceExporterBlind
        expr: max by (namespace, service) (headrace_exporter_up) == 0 or absent(headrace_exporter_up)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The backlog is not being measured, so other alerts cannot fire
          runbook: docs/runbook.md#headraceexporterblind
