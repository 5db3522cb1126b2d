# For `promtool test rules`. Beside each series that should fire stands one that should not.
rule_files: [../../daemonset/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="j", instance="gone"}', values: 1x4 0x20}
      - {series: 'headroom_ready{job="j", instance="gone"}', values: 1x4 stale}
      - {series: 'up{job="j", instance="upgraded"}', values: 1x18 0 0 1x5}
      - {series: 'headroom_ready{job="j", instance="upgraded"}', values: 1x18 stale _ 1x5}
      - {series: 'up{job="j", instance="not-ours"}', values: 0x25}
      - {series: 'headroom_ready{job="j", instance="detached"}', values: 0x25}
      - {series: 'headroom_ready{job="j", instance="crashing"}', values: 1x25}
      - {series: 'process_cpu_seconds_total{job="j", instance="crashing"}', values: 30-1x25}
      - {series: 'process_cpu_seconds_total{job="j", instance="not-ours"}', values: 30-1x25}
      - {series: 'process_cpu_seconds_total{job="j", instance="upgraded"}', values: 1+1x18 1+1x5}
      - {series: 'headroom_problems{instance="disk-full"}', values: 1x25}
      - {series: 'headroom_problems{instance="clock-stepped"}', values: 0x9 1x10 0x5}
      - {series: 'headroom_flows{instance="a"}', values: 900x25}
      - {series: 'headroom_max_flows{instance="a"}', values: 1000x25}
      - {series: 'headroom_flows{instance="b"}', values: 900x25}
      - {series: 'headroom_max_flows{instance="b"}', values: 2000x25}
      - {series: 'headroom_drops_total{instance="a", reason="table_full"}', values: 0+5x25}
      - {series: 'headroom_drops_total{instance="a", reason="no_flow"}', values: 0+500x25}
      - {series: 'headroom_drops_total{instance="b", reason="no_route"}', values: 0x12 9x12}
      - {series: 'headroom_peer_reporting{instance="a", peer="b"}', values: 0x25}
      - {series: 'headroom_peer_reporting{instance="a", peer="c"}', values: 1x18 0 0 1x5}
      - {series: 'headroom_api_refusals_total{instance="a", code="429"}', values: 0+600x25}
      - {series: 'headroom_api_refusals_total{instance="a", code="401"}', values: 0+1x25}
      - {series: 'headroom_service_backends{service="dead", state="ready"}', values: 0x25}
      - {series: 'headroom_service_backends{service="dead", state="full"}', values: 0x25}
      - {series: 'headroom_service_backends{service="dead", state="down"}', values: 2x25}
      - {series: 'headroom_service_backends{service="busy", state="ready"}', values: 0x25}
      - {series: 'headroom_service_backends{service="busy", state="full"}', values: 2x25}
      - {series: 'headroom_service_backends{service="fine", state="ready"}', values: 1x25}
      - {series: 'headroom_service_backends{service="fine", state="full"}', values: 1x25}
      - {series: 'headroom_service_backends{service="scaled-to-zero", state="ready"}', values: 0x25}
      - {series: 'headroom_backend_up{service="s", backend="down"}', values: 0x25}
      - {series: 'headroom_backend_load_problems{service="s", backend="down"}', values: 1x25}
      - {series: 'headroom_backend_up{service="s", backend="mute"}', values: 1x25}
      - {series: 'headroom_backend_load_problems{service="s", backend="mute"}', values: 1x25}
    promql_expr_test:
      - expr: count without (alertstate, severity, job) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="HeadroomDaemonDown", instance="gone"}'}
          - {value: 1, labels: '{alertname="HeadroomNotForwarding", instance="detached"}'}
          - {value: 1, labels: '{alertname="HeadroomProblems", instance="disk-full"}'}
          - {value: 1, labels: '{alertname="HeadroomRestarting", instance="crashing"}'}
          - {value: 1, labels: '{alertname="HeadroomServiceDown", service="dead"}'}
          - {value: 1, labels: '{alertname="HeadroomServiceFull", service="busy"}'}
          - {value: 1, labels: '{alertname="HeadroomBackendDown", service="s", backend="down"}'}
          - {value: 1, labels: '{alertname="HeadroomLoadUnknown", service="s", backend="mute"}'}
          - {value: 1, labels: '{alertname="HeadroomFlowTableFilling", instance="a"}'}
          - {value: 1, labels: '{alertname="HeadroomDropping", instance="a", reason="table_full"}'}
          - {value: 1, labels: '{alertname="HeadroomPeerLost", instance="a", peer="b"}'}
          - {value: 1, labels: '{alertname="HeadroomApiRefusing", instance="a", code="429"}'}
    alert_rule_test:
      - alertname: HeadroomFlowTableFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: The flow table of a is 90% full}
