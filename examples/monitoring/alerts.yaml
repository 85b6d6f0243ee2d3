# Prometheus alerts for a deployment's /metrics. `promtool test rules alerts-test.yaml` shows each one firing.
groups:
  - name: muster
    rules:
      - alert: MusterNotServing
        expr: muster_state{state=~"recovering|pending|failed"} == 1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No replica serves: the deployment is {{ $labels.state }}."}
      - alert: MusterUnanswered
        expr: muster_deployments_unanswered > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A deployment on this port gives no metrics."}
      - alert: MusterBreakerOpen
        expr: muster_breaker_open == 1
        labels: {severity: critical}
        annotations: {summary: "Too much hardware is failing at once, so no more is retired. See muster health."}
      - alert: MusterWrongAnswer
        expr: time() - muster_incident_timestamp_seconds{signal="wrong_answer"} < 3600
        labels: {severity: critical}
        annotations: {summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} had a part in a wrong answer."}
      - alert: MusterDegraded
        expr: muster_state{state="degraded"} == 1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The deployment is degraded. See muster status."}
      - alert: MusterHardwareRetired
        expr: muster_hardware_state{state="retired"} == 1
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.node }}{{ with $labels.gpu }}:{{ . }}{{ end }} is retired. See muster health."}
      - alert: MusterRankSlow
        expr: muster_rank_state{state="slow"} == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Rank {{ $labels.rank }} on {{ $labels.node }} holds its replica up."}
      - alert: MusterRestarting
        expr: increase(muster_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations: {summary: "Replicas restart again and again."}
      - alert: MusterRequestsFailing
        expr: >-
          sum without (outcome) (rate(muster_requests_total{outcome="failed"}[5m]))
          / sum without (outcome) (rate(muster_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over 1% of requests fail."}
      - alert: MusterRequestsRejected
        expr: >-
          sum without (outcome) (rate(muster_requests_total{outcome="rejected"}[5m]))
          / sum without (outcome) (rate(muster_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of requests get a 429."}
