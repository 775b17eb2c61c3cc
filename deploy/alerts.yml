# Prometheus alert rules. docs/alerts.md says what to do about each.
# Every gateway reports the whole pool, so the rules take the max over gateways, never the sum.
# Whether a cell is up is each gateway's own finding, so that takes the min.
groups:
  - name: tokenwire
    rules:
      - alert: TokenwireUnreachable
        expr: absent(tokenwire_workers)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway reports a model, so the gateways, Redis or all workers are down

      - alert: TokenwireCellDown
        expr: min by (namespace, cell) (tokenwire_cell_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A gateway can't reach the Redis of cell {{ $labels.cell }}"

      - alert: TokenwireRedisFull
        expr: max by (namespace) (max_over_time(tokenwire_redis_full[2m])) == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Redis is out of memory, and new requests are refused

      - alert: TokenwireNoWorkers
        expr: >-
          max by (namespace, model) (tokenwire_workers) == 0
          and max by (namespace, model) (max_over_time(tokenwire_queue_depth[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Requests wait for {{ $labels.model }}, which has no worker"

      - alert: TokenwireStalled
        expr: >-
          max by (namespace, model) (tokenwire_running) > 0
          and max by (namespace, model) (rate(tokenwire_tokens_total{kind="completion"}[2m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has running generations, but makes no tokens"

      - alert: TokenwireErrors
        expr: >-
          max by (namespace, model) (rate(tokenwire_finished_total{reason="error"}[10m]))
          / max by (namespace, model) (sum without (reason) (rate(tokenwire_finished_total[10m])))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.model }}'s generations fail"

      - alert: TokenwireSlowFirstToken
        expr: >-
          histogram_quantile(0.95, max by (namespace, model, le)
          (rate(tokenwire_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty requests waits over 5 s for {{ $labels.model }}'s first token"

      - alert: TokenwireQueueFull
        expr: max by (namespace, model) (rate(tokenwire_refused_total{limit="queue"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }}'s queue is full, and requests are refused"

      - alert: TokenwireWorkersLost
        expr: >-
          max by (namespace, model) (changes(tokenwire_failovers_total{cause="lease"}[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps losing workers in mid-reply"

      - alert: TokenwireKeysFileBroken
        expr: tokenwire_keys_file_error == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can't use its keys file, and could not start again"

      - alert: TokenwireWebhooksFailing
        expr: >-
          max by (namespace, key) (rate(tokenwire_webhooks_total{outcome="failed"}[5m])) > 0
          and max by (namespace, key) (tokenwire_webhooks_pending) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.key }}'s receiver is not taking its webhooks"

      - alert: TokenwireWebhooksDropped
        expr: >-
          max by (namespace, key) (increase(tokenwire_webhooks_total{outcome="dropped"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Webhooks of {{ $labels.key }} have been given up"
