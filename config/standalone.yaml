# One machine, one replica of each consumer:
#   headrace worker APP --config config/standalone.yaml
# Flags and HEADRACE_* variables beat this file. docs/settings.md lists every setting.

# A lane has one step thread for each partition assigned to it, so the one replica runs 20 per lane.
# Partitions can grow but never shrink; `headrace scale` changes this file and the topics together.
partitions: 20
replicas: 1
