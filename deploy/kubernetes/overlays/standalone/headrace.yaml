# The workers' settings. Addresses and credentials belong in the Secret, not here.

# Each pod runs one step thread for every partition that it is assigned. Partitions can grow but never shrink.
partitions: 20
# Kept equal to the counts in kustomization.yaml by `headrace scale`.
replicas: 1
