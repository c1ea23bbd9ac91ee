# Row events from MongoDB collections. Patch `args` to name yours; the second replica is a standby.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - watcher.yaml
