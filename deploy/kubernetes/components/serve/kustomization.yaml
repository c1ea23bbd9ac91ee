# The HTTP API and the console. Make a key first: without one it refuses to listen beyond loopback.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - serve.yaml
