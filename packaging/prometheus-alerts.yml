# Alerts on the hub's /metrics. Add this file to rule_files in prometheus.yml.
groups:
  - name: fleet
    rules:
      - alert: FleetHubBlind
        expr: fleet_hub_fleet_current == 0 or absent(fleet_hub_fleet_current)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The hub is down or has lost NATS, so no other alert on the fleet can fire.

      - alert: FleetManyDevicesOffline
        expr: >-
          sum without (status) (fleet_hub_devices{status="offline"}) > 1
          and sum without (status) (fleet_hub_devices{status="offline"}) > sum without (status) (fleet_hub_devices) / 10
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} devices are offline, over a tenth of the fleet."

      - alert: FleetDeviceOffline
        expr: fleet_hub_device_up == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} is offline or stopped."

      - alert: FleetDeviceCondition
        expr: fleet_hub_device_condition > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} has {{ $labels.code }}; see fleetctl describe device {{ $labels.device }}."

      - alert: FleetWorkloadFailing
        expr: fleet_hub_workloads{state=~"degraded|rolled-back|refused|retrying"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.deployment }} is {{ $labels.state }} on {{ $value }} of its devices."

      - alert: FleetServiceDown
        expr: sum without (deployment) (fleet_hub_service_instances) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }} has no healthy instance, or is scaled to zero."

      - alert: FleetStoreNearlyFull
        expr: fleet_hub_store_bytes / fleet_hub_store_limit_bytes > 0.8
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.store }} store is over 80% full; see fleetctl gc."

      - alert: FleetRolloutStuck
        expr: fleet_hub_rollout{state=~"undriven|halted"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The rollout of {{ $labels.name }} is {{ $labels.state }}."
