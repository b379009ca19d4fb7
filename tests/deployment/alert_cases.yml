# For `promtool test rules`. Each case lists all the alerts that fire, so none fires for another's cause.
rule_files: [../../docker/prometheus/alerts.yml]

tests:
  - name: a healthy service, and a quiet one whose few images are all rejected
    interval: 1m
    input_series:
      - {series: 'up{job="oodguard"}', values: 1x60}
      - {series: 'oodguard_state_up{job="oodguard"}', values: 1x58 0 0}
      - {series: 'oodguard_model_in_sync{job="oodguard"}', values: 1x60}
      - {series: 'oodguard_drift_alarm{job="oodguard",signal="scores"}', values: 0x60}
      - {series: 'oodguard_target_reject_rate{job="oodguard"}', values: 0.05+0x60}
      - {series: 'oodguard_predictions_total{job="oodguard",verdict="accepted"}', values: 0+92x60}
      - {series: 'oodguard_predictions_total{job="oodguard",verdict="rejected"}', values: 0+8x60}
      - {series: 'oodguard_requests_total{job="oodguard"}', values: 0+1000x60}
      - {series: 'oodguard_errors_total{job="oodguard",code="overloaded"}', values: 0+1x60}
      - {series: 'oodguard_errors_total{job="oodguard",code="bad_image"}', values: 0+90x60}
      - {series: 'oodguard_target_reject_rate{job="quiet"}', values: 0.05+0x60}
      - {series: 'oodguard_predictions_total{job="quiet",verdict="rejected"}', values: 0+0.2x60}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 59m, exp_samples: []}

  - name: the world changes
    interval: 1m
    input_series:
      - {series: 'oodguard_drift_alarm{job="oodguard",signal="scores"}', values: 0x10 1x50}
      - {series: 'oodguard_target_reject_rate{job="oodguard"}', values: 0.05+0x60}
      - {series: 'oodguard_predictions_total{job="oodguard",verdict="accepted"}', values: 0+88x60}
      - {series: 'oodguard_predictions_total{job="oodguard",verdict="rejected"}', values: 0+12x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="OodguardDrift"}', value: 1}
          - {labels: '{alertname="OodguardOodRateHigh"}', value: 1}

  - name: replicas in trouble
    interval: 1m
    input_series:
      - {series: 'up{job="oodguard",instance="a"}', values: 0x10}
      - {series: 'oodguard_state_up{job="oodguard",instance="b"}', values: 0x10}
      - {series: 'oodguard_model_in_sync{job="oodguard",instance="c"}', values: 0x10}
      - {series: 'oodguard_errors_total{job="oodguard",code="non_finite_score"}', values: 0 0 1x8}
      - {series: 'oodguard_worker_restarts_total{job="oodguard",instance="d"}', values: 0 0 0 1x7}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="OodguardDown"}', value: 1}
          - {labels: '{alertname="OodguardStateStoreDown"}', value: 1}
          - {labels: '{alertname="OodguardSwapNotFollowed"}', value: 1}
          - {labels: '{alertname="OodguardServerErrors"}', value: 1}
          - {labels: '{alertname="OodguardWorkersDying"}', value: 1}

  - name: pods found by Kubernetes discovery, in a job shared with other programs
    interval: 1m
    input_series:
      - {series: 'up{job="pods",instance="died"}', values: 1 1 0x20}
      - {series: 'oodguard_state_up{job="pods",instance="died"}', values: 1 1 stale}
      - {series: 'up{job="pods",instance="never-up",app_kubernetes_io_name="oodguard"}', values: 0x20}
      - {series: 'up{job="pods",instance="another-program"}', values: 0x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: [{labels: '{alertname="OodguardDown"}', value: 2}]}

  - name: overload
    interval: 1m
    input_series:
      - {series: 'oodguard_requests_total{job="oodguard"}', values: 0+1000x20}
      - {series: 'oodguard_errors_total{job="oodguard",code="overloaded"}', values: 0+100x20}
      - {series: 'oodguard_request_duration_seconds_bucket{job="oodguard",route="/predict",le="1.0"}', values: 0+500x20}
      - {series: 'oodguard_request_duration_seconds_bucket{job="oodguard",route="/predict",le="2.5"}', values: 0+1000x20}
      - {series: 'oodguard_request_duration_seconds_bucket{job="oodguard",route="/predict",le="+Inf"}', values: 0+1000x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="OodguardSheddingLoad"}', value: 1}
          - {labels: '{alertname="OodguardSlow"}', value: 1}
