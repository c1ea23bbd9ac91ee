# Cluster mode. `headrace scale --overlay deploy/kubernetes/overlays/cluster` rewrites the sizes here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base

replicas:
  - name: workflowconsumer
    count: 4
  - name: workflowrouterconsumer
    count: 4

configMapGenerator:
  - name: headrace-config
    behavior: replace
    files:
      - headrace.yaml
