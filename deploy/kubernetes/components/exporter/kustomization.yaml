# LAG, DUE, HELD and group membership for Prometheus, also while every worker is down.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - exporter.yaml
