# Prometheus alert rules. docs/operations.md says what to do about each.
groups:
  - name: headroom
    rules:
      - alert: HeadroomDaemonDown
        # By what it once exported, so that the scrape job may have any name.
        expr: up == 0 and on (job, instance) last_over_time(headroom_ready[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, so placement there is blind to load"
      - alert: HeadroomNotForwarding
        expr: headroom_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is attached to no interface"
      - alert: HeadroomProblems
        expr: headroom_problems > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has problems that `headroom status` lists"
      - alert: HeadroomRestarting
        expr: >-
          resets(process_cpu_seconds_total[15m]) >= 3
          and on (job, instance) last_over_time(headroom_ready[15m])
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps restarting"
      - alert: HeadroomServiceDown
        expr: >-
          sum without (state) (headroom_service_backends{state=~"ready|full"}) == 0
          and sum without (state) (headroom_service_backends) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Every backend of {{ $labels.service }} is down or draining"
      - alert: HeadroomServiceFull
        expr: >-
          sum without (state) (headroom_service_backends{state="ready"}) == 0
          and sum without (state) (headroom_service_backends{state="full"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No backend of {{ $labels.service }} has room"
      - alert: HeadroomBackendDown
        expr: headroom_backend_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} of {{ $labels.service }} fails its health check"
      - alert: HeadroomLoadUnknown
        expr: headroom_backend_load_problems > 0 and headroom_backend_up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The load of {{ $labels.backend }} of {{ $labels.service }} cannot be read"
      - alert: HeadroomFlowTableFilling
        expr: headroom_flows / headroom_max_flows > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The flow table of {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
      - alert: HeadroomDropping
        # The other reasons are what any network's stray packets earn.
        expr: rate(headroom_drops_total{reason=~"table_full|no_port|no_route|internal"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} drops packets for {{ $labels.reason }}"
      - alert: HeadroomPeerLost
        expr: headroom_peer_reporting == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no reports from {{ $labels.peer }}"
      - alert: HeadroomApiRefusing
        expr: rate(headroom_api_refusals_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The API of {{ $labels.instance }} turns requests away with {{ $labels.code }}"
