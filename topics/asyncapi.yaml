# Written by generate.py; do not edit.
asyncapi: 3.0.0
info:
  title: Headrace
  version: '1'
  description: Messages are UTF-8 JSON of at most 900,000 bytes, whose values nest at most 100 deep. Unknown fields are ignored. `kafka.topic_prefix` goes in front of every topic and group.
defaultContentType: application/json
channels:
  WorkFlow:
    address: WorkFlow
    description: New main runs
    messages:
      start:
        $ref: '#/components/messages/start'
      signal:
        $ref: '#/components/messages/signal'
      update:
        $ref: '#/components/messages/update'
      query:
        $ref: '#/components/messages/query'
      cancel:
        $ref: '#/components/messages/cancel'
      resume:
        $ref: '#/components/messages/resume'
  WorkFlow-Process:
    address: WorkFlow-Process
    description: Children, and resumes of main and manual runs
    messages:
      start:
        $ref: '#/components/messages/start'
      signal:
        $ref: '#/components/messages/signal'
      update:
        $ref: '#/components/messages/update'
      query:
        $ref: '#/components/messages/query'
      cancel:
        $ref: '#/components/messages/cancel'
      resume:
        $ref: '#/components/messages/resume'
  WorkFlow-Button:
    address: WorkFlow-Button
    description: 'Manual runs: a person is waiting'
    messages:
      start:
        $ref: '#/components/messages/start'
      signal:
        $ref: '#/components/messages/signal'
      update:
        $ref: '#/components/messages/update'
      query:
        $ref: '#/components/messages/query'
      cancel:
        $ref: '#/components/messages/cancel'
      resume:
        $ref: '#/components/messages/resume'
  WorkFlow-Batch:
    address: WorkFlow-Batch
    description: Bulk starts, with their children and resumes
    messages:
      start:
        $ref: '#/components/messages/start'
      signal:
        $ref: '#/components/messages/signal'
      update:
        $ref: '#/components/messages/update'
      query:
        $ref: '#/components/messages/query'
      cancel:
        $ref: '#/components/messages/cancel'
      resume:
        $ref: '#/components/messages/resume'
  WorkFlow-Router:
    address: WorkFlow-Router
    description: Throttled and redirected runs, slow workflows and crash suspects
    messages:
      start:
        $ref: '#/components/messages/start'
      signal:
        $ref: '#/components/messages/signal'
      update:
        $ref: '#/components/messages/update'
      query:
        $ref: '#/components/messages/query'
      cancel:
        $ref: '#/components/messages/cancel'
      resume:
        $ref: '#/components/messages/resume'
  WorkSheet:
    address: WorkSheet
    description: Single row changes to match against triggers
    messages:
      rows:
        $ref: '#/components/messages/rows'
  WorkSheet-Batch:
    address: WorkSheet-Batch
    description: Row changes of imports and bulk edits
    messages:
      rows:
        $ref: '#/components/messages/rows'
  WorkSheet-Router:
    address: WorkSheet-Router
    description: Row changes of a flooding worksheet
    messages:
      rows:
        $ref: '#/components/messages/rows'
  WorkFlow-Control:
    address: WorkFlow-Control
    description: Signals, updates, queries and cancels
    messages:
      start:
        $ref: '#/components/messages/start'
      signal:
        $ref: '#/components/messages/signal'
      update:
        $ref: '#/components/messages/update'
      query:
        $ref: '#/components/messages/query'
      cancel:
        $ref: '#/components/messages/cancel'
      resume:
        $ref: '#/components/messages/resume'
  WorkFlow-DeadLetter:
    address: WorkFlow-DeadLetter
    description: What could not be handled, with its cause and origin in headers
    messages:
      deadLetter:
        $ref: '#/components/messages/deadLetter'
operations:
  readWorkFlow:
    action: receive
    channel:
      $ref: '#/channels/WorkFlow'
    bindings:
      kafka:
        groupId:
          type: string
          const: md-workflow-consumer.WorkFlow
  readWorkFlow-Process:
    action: receive
    channel:
      $ref: '#/channels/WorkFlow-Process'
    bindings:
      kafka:
        groupId:
          type: string
          const: md-workflow-consumer.WorkFlow-Process
  readWorkFlow-Button:
    action: receive
    channel:
      $ref: '#/channels/WorkFlow-Button'
    bindings:
      kafka:
        groupId:
          type: string
          const: md-workflow-consumer.WorkFlow-Button
  readWorkFlow-Batch:
    action: receive
    channel:
      $ref: '#/channels/WorkFlow-Batch'
    bindings:
      kafka:
        groupId:
          type: string
          const: md-workflow-consumer.WorkFlow-Batch
  readWorkFlow-Router:
    action: receive
    channel:
      $ref: '#/channels/WorkFlow-Router'
    bindings:
      kafka:
        groupId:
          type: string
          const: md-workflow-consumer.WorkFlow-Router
  readWorkSheet:
    action: receive
    channel:
      $ref: '#/channels/WorkSheet'
    bindings:
      kafka:
        groupId:
          type: string
          const: md-workflow-consumer.WorkSheet
  readWorkSheet-Batch:
    action: receive
    channel:
      $ref: '#/channels/WorkSheet-Batch'
    bindings:
      kafka:
        groupId:
          type: string
          const: md-workflow-consumer.WorkSheet-Batch
  readWorkSheet-Router:
    action: receive
    channel:
      $ref: '#/channels/WorkSheet-Router'
    bindings:
      kafka:
        groupId:
          type: string
          const: md-workflow-consumer.WorkSheet-Router
  readWorkFlow-Control:
    action: receive
    channel:
      $ref: '#/channels/WorkFlow-Control'
    bindings:
      kafka:
        groupId:
          type: string
          const: md-workflow-consumer.WorkFlow-Control
  writeDeadLetter:
    action: send
    channel:
      $ref: '#/channels/WorkFlow-DeadLetter'
components:
  messages:
    start:
      name: start
      summary: Start a run. One run exists per workspace and run id, however often this is sent.
      headers:
        $ref: '#/components/schemas/headers'
      payload:
        $ref: ./schemas/start.json
      bindings:
        kafka:
          key:
            type: string
            description: The run id, or any key that should keep order
      examples:
      - name: smallest
        payload:
          workflow: hello
      - name: order
        payload:
          type: start
          workspace: acme
          run_id: order-17
          workflow: fulfil
          input:
            total: 12
      - name: later
        payload:
          workflow: remind
          run_id: reminder-4
          at: '2030-01-01T09:00:00Z'
          deadline: 3600
    signal:
      name: signal
      summary: Mail for a run, delivered once per id. It may precede the run.
      headers:
        $ref: '#/components/schemas/headers'
      payload:
        $ref: ./schemas/signal.json
      bindings:
        kafka:
          key:
            type: string
            description: The run id, or any key that should keep order
      examples:
      - name: approve
        payload:
          type: signal
          workspace: acme
          run_id: order-17
          name: approve
          payload: true
          id: click-1
    update:
      name: update
      summary: Mail for an entity, whose answer is stored under the id.
      headers:
        $ref: '#/components/schemas/headers'
      payload:
        $ref: ./schemas/update.json
      bindings:
        kafka:
          key:
            type: string
            description: The run id, or any key that should keep order
      examples:
      - name: add
        payload:
          type: update
          run_id: cart-3
          name: add
          payload: tea
          id: add-1
    query:
      name: query
      summary: A question about an entity's saved state, whose answer is stored under the id.
      headers:
        $ref: '#/components/schemas/headers'
      payload:
        $ref: ./schemas/query.json
      bindings:
        kafka:
          key:
            type: string
            description: The run id, or any key that should keep order
      examples:
      - name: total
        payload:
          type: query
          run_id: cart-3
          name: total
          id: ask-1
    cancel:
      name: cancel
      summary: Cancel a run. `force` skips its clean-up.
      headers:
        $ref: '#/components/schemas/headers'
      payload:
        $ref: ./schemas/cancel.json
      bindings:
        kafka:
          key:
            type: string
            description: The run id, or any key that should keep order
      examples:
      - name: order
        payload:
          type: cancel
          workspace: acme
          run_id: order-17
    resume:
      name: resume
      summary: 'Sent by workers alone: continue a stored run, unless its epoch has moved on.'
      headers:
        $ref: '#/components/schemas/headers'
      payload:
        $ref: ./schemas/resume.json
      bindings:
        kafka:
          key:
            type: string
            description: The run id, or any key that should keep order
      examples:
      - name: order
        payload:
          type: resume
          workspace: acme
          run_id: order-17
          epoch: 3
    rows:
      name: rows
      summary: One row change (`row_id`, `event`, `row`, `before`), or many in `rows`.
      headers:
        $ref: '#/components/schemas/headers'
      payload:
        $ref: ./schemas/rows.json
      bindings:
        kafka:
          key:
            type: string
            description: The workspace, worksheet and row
      examples:
      - name: one
        payload:
          workspace: acme
          worksheet: orders
          row_id: '17'
          event: updated
          row:
            paid: true
          before: {}
          id: e-1
      - name: many
        payload:
          workspace: acme
          worksheet: orders
          rows:
          - row_id: '18'
            event: created
            row:
              paid: false
          id: e-2
    deadLetter:
      name: deadLetter
      summary: The original key and bytes of what could not be handled.
      contentType: application/octet-stream
      headers:
        type: object
        properties:
          x-delivery-attempt:
            type: string
            description: The delivery attempt, a whole number from 1. Absent means 1.
            pattern: ^[1-9][0-9]{0,8}$
          x-message-id:
            type: string
            description: Stands in for a missing `run_id` or `id`, so that a forward or redrive keeps its identity.
          x-redirect-reason:
            type: string
            description: Why the work was moved to a Router topic.
          x-origin-topic:
            type: string
            description: Where a forwarded or dead-lettered record was first read.
          x-origin-timestamp:
            type: string
            description: The event's own time, in milliseconds since 1970. Absent means the record's timestamp.
          x-order-timestamp:
            type: string
            description: 'Set by workers: milliseconds that order a triggered run, in place of an earlier time.'
          x-event-order:
            type: string
            description: 'On a row event: 16 lower-case hex digits that order the events of one millisecond. Optional.'
          x-encrypted:
            type: string
            description: 'Set by Headrace on a value that it has encrypted: the workspace whose key it is under.'
          traceparent:
            type: string
            description: The W3C trace context of the producer.
          x-error-code:
            type: string
            description: Why it could not be handled.
            examples:
            - INVALID_JSON
            - INVALID_MESSAGE
            - INVALID_HEADER
            - UNSUPPORTED_VERSION
            - LIMIT_EXCEEDED
            - INVALID_INPUT
            - INVALID_RESULT
            - STEP_FAILED
            - STEP_TIMEOUT
            - WORKFLOW_ERROR
            - UNKNOWN_WORKFLOW
            - MAX_DELIVERIES_EXCEEDED
            - STORE_REFUSED
            - THROTTLE_LIMIT_REACHED
            - WORKFLOW_DISABLED
            - ALREADY_EXECUTING
            - LOCK_DEADLOCK
            - LOCK_OVERDUE
            - SUPERSEDED
            - CANCELLED
            - DEADLINE_EXCEEDED
            - REJECTED
            - UNKNOWN_HANDLER
            - RUN_FINISHED
            - RUN_NOT_FOUND
            - QUERY_FAILED
            - TRIGGER_FAILED
            - HISTORY_LOST
            - LOOP_DETECTED
            - KEY_MISSING
            - WORKSPACE_CLOSED
            - VALUE_MISSING
            - KEY_FAILED
            - MERGED
            - INVALID_FLOW
            - EXPRESSION_FAILED
            - FLOW_STOPPED
          x-error-message:
            type: string
            description: The cause, in words.
          x-origin-partition:
            type: string
            description: The original's partition.
          x-origin-offset:
            type: string
            description: The original's offset.
          x-truncated-from-bytes:
            type: string
            description: The original's size, if the topic had no room for all of it.
          x-workspace:
            type: string
            description: The workspace, if it is known.
          x-run-id:
            type: string
            description: The run, if it is known.
          x-workflow:
            type: string
            description: On a trigger's dead letter, the one workflow that a redrive fires.
  schemas:
    headers:
      type: object
      properties:
        x-delivery-attempt:
          type: string
          description: The delivery attempt, a whole number from 1. Absent means 1.
          pattern: ^[1-9][0-9]{0,8}$
        x-message-id:
          type: string
          description: Stands in for a missing `run_id` or `id`, so that a forward or redrive keeps its identity.
        x-redirect-reason:
          type: string
          description: Why the work was moved to a Router topic.
        x-origin-topic:
          type: string
          description: Where a forwarded or dead-lettered record was first read.
        x-origin-timestamp:
          type: string
          description: The event's own time, in milliseconds since 1970. Absent means the record's timestamp.
        x-order-timestamp:
          type: string
          description: 'Set by workers: milliseconds that order a triggered run, in place of an earlier time.'
        x-event-order:
          type: string
          description: 'On a row event: 16 lower-case hex digits that order the events of one millisecond. Optional.'
        x-encrypted:
          type: string
          description: 'Set by Headrace on a value that it has encrypted: the workspace whose key it is under.'
        traceparent:
          type: string
          description: The W3C trace context of the producer.
