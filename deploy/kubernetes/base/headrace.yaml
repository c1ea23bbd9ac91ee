# The workers' settings. Each overlay replaces this file. Addresses and credentials belong in the Secret.
partitions: 10
replicas: 1
