# With kafka.topic_prefix, put it before every topic and group. TLS and SASL need a TriggerAuthentication.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: workflowconsumer
spec:
  scaleTargetRef:
    name: workflowconsumer
  # Never 0: a timer makes no LAG while no worker runs.
  minReplicaCount: 1
  # The number of partitions. A replica beyond it would be idle.
  maxReplicaCount: 10
  triggers:
    - type: kafka
      metadata:
        <<: &kafka
          bootstrapServersFromEnv: HEADRACE_KAFKA__BOOTSTRAP_SERVERS
          lagThreshold: "1000"
          # Counts a partition that has no commit yet.
          offsetResetPolicy: earliest
        topic: WorkFlow
        consumerGroup: md-workflow-consumer.WorkFlow
    - type: kafka
      metadata:
        <<: *kafka
        topic: WorkFlow-Process
        consumerGroup: md-workflow-consumer.WorkFlow-Process
    - type: kafka
      metadata:
        <<: *kafka
        topic: WorkFlow-Button
        consumerGroup: md-workflow-consumer.WorkFlow-Button
    - type: kafka
      metadata:
        <<: *kafka
        topic: WorkFlow-Batch
        consumerGroup: md-workflow-consumer.WorkFlow-Batch
    - type: kafka
      metadata:
        <<: *kafka
        topic: WorkSheet
        consumerGroup: md-workflow-consumer.WorkSheet
    - type: kafka
      metadata:
        <<: *kafka
        topic: WorkSheet-Batch
        consumerGroup: md-workflow-consumer.WorkSheet-Batch
    - type: kafka
      metadata:
        <<: *kafka
        topic: WorkFlow-Control
        consumerGroup: md-workflow-consumer.WorkFlow-Control
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: workflowrouterconsumer
spec:
  scaleTargetRef:
    name: workflowrouterconsumer
  # Never 0: a timer makes no LAG while no worker runs.
  minReplicaCount: 1
  # The number of partitions. A replica beyond it would be idle.
  maxReplicaCount: 10
  triggers:
    - type: kafka
      metadata:
        <<: &kafka
          bootstrapServersFromEnv: HEADRACE_KAFKA__BOOTSTRAP_SERVERS
          lagThreshold: "1000"
          # Counts a partition that has no commit yet.
          offsetResetPolicy: earliest
        topic: WorkFlow-Router
        consumerGroup: md-workflow-consumer.WorkFlow-Router
    - type: kafka
      metadata:
        <<: *kafka
        topic: WorkSheet-Router
        consumerGroup: md-workflow-consumer.WorkSheet-Router
