rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: LAG and DUE count together, and a large backlog that shrinks is no alarm
    interval: 1m
    input_series:
      - {series: 'headrace_lag{lane="WorkFlow",partition="0"}', values: 600+0x30}
      - {series: 'headrace_due{lane="WorkFlow"}', values: 500+10x30}
      - {series: 'headrace_lag{lane="WorkFlow-Batch",partition="0"}', values: 90000-100x30}
      - {series: 'headrace_lag{lane="WorkFlow-Button",partition="0",instance="a"}', values: 600+1x30}
      - {series: 'headrace_lag{lane="WorkFlow-Button",partition="0",instance="b"}', values: 600+1x30}
    alert_rule_test:
      - {eval_time: 5m, alertname: HeadraceBacklogGrowing, exp_alerts: []}
      - eval_time: 20m
        alertname: HeadraceBacklogGrowing
        exp_alerts:
          - exp_labels: {severity: warning, lane: WorkFlow}
            exp_annotations:
              summary: LAG plus DUE of WorkFlow keeps growing
              runbook: docs/runbook.md#headracebackloggrowing

  - name: Five days old
    interval: 1m
    input_series:
      - {series: 'headrace_oldest_message_seconds{lane="WorkFlow"}', values: 431400+60x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: HeadraceBacklogNearRetention, exp_alerts: []}
      - eval_time: 20m
        alertname: HeadraceBacklogNearRetention
        exp_alerts:
          - exp_labels: {severity: critical, lane: WorkFlow}
            exp_annotations:
              summary: Kafka will soon delete unread messages of WorkFlow
              runbook: docs/runbook.md#headracebacklognearretention

  - name: An unused row lane may be empty, but not one with LAG
    interval: 1m
    input_series:
      - {series: 'headrace_group_members{lane="WorkFlow"}', values: 1+0x4 0+0x10}
      - {series: 'headrace_group_members{lane="WorkSheet-Batch"}', values: 0+0x15}
      - {series: 'headrace_group_members{lane="WorkSheet"}', values: 0+0x15}
      - {series: 'headrace_lag{lane="WorkSheet",partition="0"}', values: 0+0x4 3+0x10}
    alert_rule_test:
      - {eval_time: 6m, alertname: HeadraceGroupEmpty, exp_alerts: []}
      - eval_time: 10m
        alertname: HeadraceGroupEmpty
        exp_alerts:
          - exp_labels: {severity: critical, lane: WorkFlow}
            exp_annotations:
              summary: No worker reads WorkFlow
              runbook: docs/runbook.md#headracegroupempty
          - exp_labels: {severity: critical, lane: WorkSheet}
            exp_annotations:
              summary: No worker reads WorkSheet
              runbook: docs/runbook.md#headracegroupempty

  - name: Held for an hour
    interval: 1m
    input_series:
      - {series: 'headrace_oldest_held_seconds{reason="throttled"}', values: 3000+60x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: HeadraceHeldRunsAgeing, exp_alerts: []}
      - eval_time: 20m
        alertname: HeadraceHeldRunsAgeing
        exp_alerts:
          - exp_labels: {severity: warning, reason: throttled}
            exp_annotations:
              summary: Runs have been held (throttled) for over an hour
              runbook: docs/runbook.md#headraceheldrunsageing

  - name: Parked for longer than a deploy
    interval: 1m
    input_series:
      - {series: 'headrace_parked', values: 0 4 4 0 0 1+0x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: HeadraceRunsParked, exp_alerts: []}
      - eval_time: 12m
        alertname: HeadraceRunsParked
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Runs are parked for missing or changed code
              runbook: docs/runbook.md#headracerunsparked

  - name: Only new dead letters count
    interval: 1m
    input_series:
      - {series: 'headrace_dead_letter_records_total', values: 7+0x9 8+0x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: HeadraceDeadLetters, exp_alerts: []}
      - eval_time: 11m
        alertname: HeadraceDeadLetters
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Dead letters were written
              runbook: docs/runbook.md#headracedeadletters
      - {eval_time: 30m, alertname: HeadraceDeadLetters, exp_alerts: []}

  - name: A worker's first capped run, and its second
    interval: 1m
    input_series:
      - {series: 'headrace_dead_letters_total{code="MAX_DELIVERIES_EXCEEDED"}', values: _x5 1+0x29 2+0x5}
      - {series: 'headrace_dead_letters_total{code="INVALID_MESSAGE"}', values: 0+1x40}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceDeliveryCapReached, exp_alerts: []}
      - eval_time: 6m
        alertname: HeadraceDeliveryCapReached
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A run killed its process until the delivery cap ended it
              runbook: docs/runbook.md#headracedeliverycapreached
      - {eval_time: 30m, alertname: HeadraceDeliveryCapReached, exp_alerts: []}
      - eval_time: 37m
        alertname: HeadraceDeliveryCapReached
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A run killed its process until the delivery cap ended it
              runbook: docs/runbook.md#headracedeliverycapreached

  - name: A loss seen by the exporter, by a running worker, and by a new one
    interval: 1m
    input_series:
      - {series: 'headrace_lost{lane="WorkFlow"}', values: 0+0x69 5+0x5}
      - {series: 'headrace_messages_lost_total{lane="WorkFlow-Batch"}', values: 0+0x69 5+0x70}
      - {series: 'headrace_messages_lost_total{lane="WorkFlow-Button"}', values: _x70 5+0x70}
    alert_rule_test:
      - {eval_time: 69m, alertname: HeadraceMessagesLost, exp_alerts: []}
      - eval_time: 72m
        alertname: HeadraceMessagesLost
        exp_alerts:
          - exp_labels: {severity: critical, lane: WorkFlow}
            exp_annotations:
              summary: Kafka deleted unread messages of WorkFlow
              runbook: docs/runbook.md#headracemessageslost
          - exp_labels: {severity: critical, lane: WorkFlow-Batch}
            exp_annotations:
              summary: Kafka deleted unread messages of WorkFlow-Batch
              runbook: docs/runbook.md#headracemessageslost
          - exp_labels: {severity: critical, lane: WorkFlow-Button}
            exp_annotations:
              summary: Kafka deleted unread messages of WorkFlow-Button
              runbook: docs/runbook.md#headracemessageslost
      - {eval_time: 139m, alertname: HeadraceMessagesLost, exp_alerts: []}

  - name: Kafka is unreachable, and then the exporter is gone
    interval: 1m
    input_series:
      - {series: 'headrace_exporter_up{service="kafka"}', values: 1+0x4 0+0x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: HeadraceExporterBlind, exp_alerts: []}
      - eval_time: 12m
        alertname: HeadraceExporterBlind
        exp_alerts:
          - exp_labels: {severity: critical, service: kafka}
            exp_annotations:
              summary: The backlog is not being measured, so other alerts cannot fire
              runbook: docs/runbook.md#headraceexporterblind
      - eval_time: 30m
        alertname: HeadraceExporterBlind
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The backlog is not being measured, so other alerts cannot fire
              runbook: docs/runbook.md#headraceexporterblind
