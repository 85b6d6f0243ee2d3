# The base, with what RDMA needs. The `baseline` pod policy refuses these privileges.
# An API server has validated the result. No pod has run from it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - target: {kind: RayCluster}
    patch: |
      # RDMA locks memory. KubeRay runs this before `ray start`.
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/command
        value: [ulimit -l unlimited]
      # Only root gets the capabilities that a container adds.
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/securityContext
        value: {runAsUser: 0, capabilities: {add: [IPC_LOCK, SYS_RESOURCE]}}
      # The device. `kubectl describe node` shows its name on your cluster; "~1" stands for "/".
      - op: add
        path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources/limits/rdma~1rdma_shared_device_a
        value: "1"
