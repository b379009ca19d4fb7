groups:
  - name: oodguard
    rules:
      - alert: OodguardDown
        # A target is oodguard's if it has had its metrics, whatever discovery calls the job.
        expr: |
          up == 0 and on (job, instance) (
            last_over_time(oodguard_state_up[1d])
            or up{job="oodguard"}
            or up{app_kubernetes_io_name="oodguard"}
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: OodguardDrift
        expr: max by (job, namespace, signal) (oodguard_drift_alarm) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Traffic is unlike the calibration images ({{ $labels.signal }}). See the console."

      - alert: OodguardOodRateHigh
        expr: |
          sum by (job, namespace) (rate(oodguard_predictions_total{verdict="rejected"}[30m]))
            / sum by (job, namespace) (rate(oodguard_predictions_total[30m]))
            > 2 * max by (job, namespace) (max_over_time(oodguard_target_reject_rate[30m]))
          and sum by (job, namespace) (increase(oodguard_predictions_total{verdict="rejected"}[30m])) >= 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of images are rejected, over twice the target."

      - alert: OodguardStateStoreDown
        expr: oodguard_state_up == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot read the state store, so γ cannot change."

      - alert: OodguardSwapNotFollowed
        expr: oodguard_model_in_sync == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot load the swapped-in model, and is not ready."

      - alert: OodguardWorkersDying
        expr: increase(oodguard_worker_restarts_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.instance }} ended early. It may be short of memory."

      - alert: OodguardSheddingLoad
        expr: |
          sum by (job, namespace) (rate(oodguard_errors_total{code="overloaded"}[5m]))
            / sum by (job, namespace) (rate(oodguard_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get 503. Add replicas."

      - alert: OodguardServerErrors
        expr: |
          sum by (job, namespace, code) (
            increase(oodguard_errors_total{code=~"internal_error|non_finite_score"}[10m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests failed with {{ $labels.code }}. The log has their ids."

      - alert: OodguardSlow
        expr: |
          histogram_quantile(0.99, sum by (job, namespace, le) (
            rate(oodguard_request_duration_seconds_bucket{route=~"/predict|.*/infer"}[5m])
          )) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One prediction in a hundred takes {{ $value | humanizeDuration }} or more."
