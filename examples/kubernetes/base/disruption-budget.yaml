apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: muster
spec:
  # One less than the workers that have a front. Kubernetes takes no maxUnavailable for a RayCluster's pods.
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # a worker without a front is never ready
  selector:
    matchLabels: {ray.io/cluster: muster, ray.io/node-type: worker}
