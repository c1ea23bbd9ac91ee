# Kubernetes, four replicas of each consumer:
#   headrace worker APP --config config/cluster.yaml
# Flags and HEADRACE_* variables beat this file. docs/settings.md lists every setting.
# Give addresses and credentials in the environment, so that this file holds no secret.

# Each pod is assigned 10 partitions of every topic, and runs as many step threads per lane.
# Partitions can grow but never shrink; `headrace scale` changes this file and the topics together.
partitions: 40
# Replicas beyond the number of partitions would be idle.
replicas: 4
