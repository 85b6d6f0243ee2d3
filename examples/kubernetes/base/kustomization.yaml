# A KubeRay cluster that serves models.yaml; see docs/tasks/kubernetes.md.
# An API server has validated these manifests. No pod has run from them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [cluster.yaml, service.yaml, disruption-budget.yaml, pod-monitor.yaml]
images:
  - {name: muster, newName: YOUR_REGISTRY/muster, newTag: TAG}
configMapGenerator:
  - name: muster
    files: [models.yaml]
    options: {disableNameSuffixHash: true}
