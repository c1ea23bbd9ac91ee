# Both consumers. They need a Secret named `headrace`, and an overlay that names your image: see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - workflowconsumer.yaml
  - workflowrouterconsumer.yaml

configMapGenerator:
  - name: headrace-config
    files:
      - headrace.yaml
