apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: muster
spec:
  # Each front reports the sums of all, so only the head's is scraped.
  selector:
    matchLabels: {ray.io/cluster: muster, ray.io/node-type: head}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      authorization:
        credentials: {name: muster-api-key, key: key}
