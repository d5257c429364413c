# Example Prometheus alert rules. They need the setting metrics_listen.
groups:
  - name: kernq
    rules:
      - alert: KernqDown
        expr: up{job="kernq"} == 0
        for: 2m
        annotations:
          summary: The daemon does not answer. See journalctl -u kernqd.
      - alert: KernqDeviceUnhealthy
        expr: kernq_device_healthy == 0
        for: 2m
        annotations:
          summary: Workers cannot start on {{ $labels.device }}. Run kernqd doctor.
      - alert: KernqHistoryFailing
        expr: kernq_history_failing == 1
        for: 5m
        annotations:
          summary: The disk under state_dir is full or read-only, so detached jobs fail.
      - alert: KernqInternalErrors
        expr: increase(kernq_jobs_total{result="INTERNAL"}[15m]) > 0
        annotations:
          summary: Jobs have met a bug in the daemon. Its log has the traceback.
      - alert: KernqWorkersDying
        expr: increase(kernq_worker_deaths_total[15m]) > 30
        annotations:
          summary: Workers keep dying on {{ $labels.device }}. See whose with kernq jobs --all.
      - alert: KernqLongWaits
        expr: histogram_quantile(0.95, rate(kernq_queue_wait_seconds_bucket[30m])) > 60
        for: 30m
        annotations:
          summary: Jobs wait for over a minute on {{ $labels.device }}. See kernq top.
      - alert: KernqDeviceNearlyFull
        expr: sum by (device) (kernq_device_memory_bytes) > 0.9 * sum by (device) (kernq_device_capacity_bytes)
        for: 30m
        annotations:
          summary: Buffers fill {{ $labels.device }}. Consider setting device_memory.
