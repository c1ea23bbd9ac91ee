# Cluster mode. `headrace scale --overlay deploy/kubernetes/overlays/cluster` rewrites the sizes here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base

components:
  - ../../components/exporter
  # - ../../components/serve
  # - ../../components/watcher

# Your image, built as deploy/app/Dockerfile shows.
images:
  - name: headrace-app
    newName: headrace-app
    newTag: 0.1.0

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
