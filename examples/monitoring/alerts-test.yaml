# For `promtool test rules`. Each alert is shown silent at one time, and firing at another.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'muster_state{state="pending"}', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: MusterNotServing, eval_time: 12m, exp_alerts: []}
      - alertname: MusterNotServing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, state: pending}
            exp_annotations: {summary: "No replica serves: the deployment is pending."}
  - interval: 1m
    input_series:
      - {series: 'muster_deployments_unanswered', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: MusterUnanswered, eval_time: 12m, exp_alerts: []}
      - alertname: MusterUnanswered
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "A deployment on this port gives no metrics."}
  - interval: 1m
    input_series:
      - {series: 'muster_breaker_open', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: MusterBreakerOpen, eval_time: 9m, exp_alerts: []}
      - alertname: MusterBreakerOpen
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Too much hardware is failing at once, so no more is retired. See muster health."}
  - interval: 1m
    input_series:
      - {series: 'muster_incident_timestamp_seconds{node="a", gpu="3", signal="wrong_answer"}', values: 0x90}
      - {series: 'muster_incident_timestamp_seconds{node="a", gpu="2", signal="xid_program"}', values: 0x90}
    alert_rule_test:
      - {alertname: MusterWrongAnswer, eval_time: 70m, exp_alerts: []}
      - alertname: MusterWrongAnswer
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, node: a, gpu: "3", signal: wrong_answer}
            exp_annotations: {summary: "GPU 3 of a had a part in a wrong answer."}
  - interval: 1m
    input_series:
      - {series: 'muster_state{state="degraded"}', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: MusterDegraded, eval_time: 20m, exp_alerts: []}
      - alertname: MusterDegraded
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning, state: degraded}
            exp_annotations: {summary: "The deployment is degraded. See muster status."}
  - interval: 1m
    input_series:
      - {series: 'muster_hardware_state{node="a", gpu="3", state="ok"}', values: 1x9 stale}
      - {series: 'muster_hardware_state{node="a", gpu="3", state="retired"}', values: _x10 1x30}
    alert_rule_test:
      - {alertname: MusterHardwareRetired, eval_time: 9m, exp_alerts: []}
      - alertname: MusterHardwareRetired
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, gpu: "3", state: retired}
            exp_annotations: {summary: "a:3 is retired. See muster health."}
  - interval: 1m
    input_series:
      - {series: 'muster_rank_state{rank="1", node="a", state="slow"}', values: _x10 1x30}
    alert_rule_test:
      - {alertname: MusterRankSlow, eval_time: 12m, exp_alerts: []}
      - alertname: MusterRankSlow
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, rank: "1", node: a, state: slow}
            exp_annotations: {summary: "Rank 1 on a holds its replica up."}
  - interval: 1m
    input_series:
      - {series: 'muster_restarts_total', values: 0x19 1 1 2 2 2 3x10}
    alert_rule_test:
      - {alertname: MusterRestarting, eval_time: 24m, exp_alerts: []}
      - alertname: MusterRestarting
        eval_time: 26m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Replicas restart again and again."}
  - interval: 1m
    input_series:
      - {series: 'muster_requests_total{outcome="finished"}', values: 0+1000x40}
      - {series: 'muster_requests_total{outcome="failed"}', values: 0+5x19 100+50x20}
    alert_rule_test:
      - {alertname: MusterRequestsFailing, eval_time: 19m, exp_alerts: []}
      - alertname: MusterRequestsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Over 1% of requests fail."}
  - interval: 1m
    input_series:
      - {series: 'muster_requests_total{outcome="finished"}', values: 0+1000x40}
      - {series: 'muster_requests_total{outcome="rejected"}', values: 0+20x19 400+200x20}
    alert_rule_test:
      - {alertname: MusterRequestsRejected, eval_time: 19m, exp_alerts: []}
      - alertname: MusterRequestsRejected
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "Over 5% of requests get a 429."}
