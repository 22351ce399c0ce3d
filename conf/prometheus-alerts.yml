# For rule_files in prometheus.yml. The rules expect a scrape job named rpmsmith.
groups:
  - name: rpmsmith
    rules:
      - alert: RpmsmithDown
        expr: up{job="rpmsmith"} == 0
        for: 3m
        labels: {severity: critical}
        annotations: {summary: "The daemon or its database does not respond"}

      - alert: RpmsmithHasNoWorker
        expr: rpmsmith_workers == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No worker is running, so nothing is built"}

      - alert: RpmsmithQueueIsSlow
        expr: rpmsmith_queue_age_seconds > 2 * 3600 unless rpmsmith_draining == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A task has waited for over two hours; the status page shows why"}

      - alert: RpmsmithIsStillDraining
        expr: rpmsmith_draining == 1
        for: 6h
        labels: {severity: warning}
        annotations: {summary: "Nothing has started for six hours; `rpmsmith resume` ends the drain"}

      - alert: RpmsmithInfrastructureFailures
        expr: >-
          sum without (state, blame) (increase(rpmsmith_tasks_ended_total{blame="infrastructure"}[1h])) > 2
          and
          sum without (state, blame) (increase(rpmsmith_tasks_ended_total{blame="infrastructure"}[1h]))
          > 0.05 * sum without (state, blame) (increase(rpmsmith_tasks_ended_total[1h]))
        labels: {severity: warning}
        annotations: {summary: "Over 5% of the last hour's tasks failed because of the infrastructure"}

      - alert: RpmsmithOutboxLags
        expr: rpmsmith_outbox_lag_seconds > 600
        labels: {severity: warning}
        annotations: {summary: "The broker or the frontend has not accepted a message for ten minutes"}

      - alert: RpmsmithMessagesAreParked
        expr: rpmsmith_outbox_parked > 0
        labels: {severity: warning}
        annotations: {summary: "A message was rejected; `rpmsmith events --resend --build ID` tries again"}

      - alert: RpmsmithFrontendIsAway
        expr: rpmsmith_frontend_trouble == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The Copr frontend is unreachable, so its tasks wait"}

      - alert: RpmsmithBuildersAreNotReleased
        expr: min_over_time(rpmsmith_builders_unreleased[30m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Builders cannot be released, and may be costing money"}

      - alert: RpmsmithDiskIsFilling
        expr: rpmsmith_disk_free_bytes / rpmsmith_disk_size_bytes < 0.1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The disk for {{ $labels.place }} has under 10% free"}

      - alert: RpmsmithWorkersArePaused
        expr: rpmsmith_workers_paused > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A worker starts no task, because its storage is nearly full, read-only or corrupt"}

      - alert: RpmsmithHostIsDown
        expr: rpmsmith_host_down == 1 unless rpmsmith_host_disabled == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Host {{ $labels.host }} of pool {{ $labels.pool }} is down; `rpmsmith builders` shows why"}
