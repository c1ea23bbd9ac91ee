# Scaled by KEDA. `headrace scale --overlay deploy/kubernetes/overlays/autoscaled` rewrites the sizes here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base

components:
  - ../../components/exporter
  - ../../components/keda
  # - ../../components/serve
  # - ../../components/watcher

# Your image, built as deploy/app/Dockerfile shows.
images:
  - name: headrace-app
    newName: headrace-app
    newTag: 0.1.0

# No replica counts: each deploy would undo KEDA's.
patches:
  - target: {kind: ScaledObject}
    patch: |-
      - {op: replace, path: /spec/minReplicaCount, value: 1}
      - {op: replace, path: /spec/maxReplicaCount, value: 40}

configMapGenerator:
  - name: headrace-config
    behavior: replace
    files:
      - headrace.yaml
