# Prometheus alert rules. Load them with `rule_files`, and set the thresholds to suit your models.
# They expect the scrape job to be named `proxy`.
groups:
  - name: proxy
    rules:
      - alert: ProxyDown
        expr: up{job="proxy"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: ProxyModelHasNoWorker
        expr: max by (job, instance, model) (proxy_worker_healthy) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No worker of {{ $labels.model }} is in rotation at {{ $labels.instance }}."
          description: "`proxy status` shows each worker's last error."

      - alert: ProxyWorkerDown
        expr: >
          proxy_worker_healthy == 0
          and on (job, instance, model) max by (job, instance, model) (proxy_worker_healthy) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} of {{ $labels.model }} is out of rotation."
          description: "`proxy status` shows its last error."

      - alert: ProxyRequestsFailing
        expr: >
          sum by (job, model) (rate(proxy_model_requests_total{status=~"5.."}[5m]))
          / sum by (job, model) (rate(proxy_model_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."
          description: "Their log lines have `error` and `engine_error`."

      - alert: ProxyRequestsTurnedAway
        expr: >
          sum by (job, model) (rate(proxy_model_requests_total{status="429"}[5m]))
          / sum by (job, model) (rate(proxy_model_requests_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} get 429."
          description: "Its queue is full or too slow, or its workers are overloaded."

      - alert: ProxyCallerAtItsLimit
        expr: sum by (job, caller, limit) (rate(proxy_caller_refusals_total[10m])) * 60 > 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.caller }} keeps reaching its {{ $labels.limit }}."

      - alert: ProxyQueueIsSlow
        expr: >
          histogram_quantile(0.9, sum by (job, model, le) (rate(proxy_queue_wait_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Rounds of {{ $labels.model }} wait {{ $value | humanizeDuration }} in the queue."
          description: "Add workers, or raise `pool.max_active` if they have room."

      - alert: ProxyFirstTokenIsSlow
        expr: >
          histogram_quantile(0.9, sum by (job, gen_ai_request_model, le)
            (rate(gen_ai_server_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gen_ai_request_model }} takes {{ $value | humanizeDuration }} to begin."
          description: "Compare `queue` with `first_token` in the log."

      - alert: ProxyCallsAreUnreadable
        expr: sum by (job, format) (rate(proxy_parse_failures_total[10m])) * 60 > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Calls in the format {{ $labels.format }} cannot be read."
          description: "See whether `tool_format` fits the model, with `proxy verify`."

      - alert: ProxyMcpServerDown
        expr: proxy_mcp_server_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The MCP server {{ $labels.server }} is not connected to {{ $labels.instance }}."
          description: "`proxy status` shows why."

      - alert: ProxyReloadRefused
        expr: proxy_config_applied == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its configuration, and runs on an older one."
          description: "`proxy status` shows why. A restart would read the refused file."

      - alert: ProxyNeedsRestart
        expr: proxy_config_restart_needed > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Changed keys wait for a restart of {{ $labels.instance }}."
          description: "`proxy status` names them."
