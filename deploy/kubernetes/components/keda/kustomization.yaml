# Scaling on each group's LAG. It needs KEDA in the cluster; overlays/autoscaled shows its use.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - scaledobjects.yaml
