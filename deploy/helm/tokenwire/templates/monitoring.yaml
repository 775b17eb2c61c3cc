{{- $component := list . "gateway" }}
{{- $labels := merge (include "tokenwire.labels" $component | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "tokenwire.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tokenwire.labels" $component | nindent 6 }}
  podMetricsEndpoints: [{port: http, path: /metrics, interval: 10s}]
{{- end }}
{{- with .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "tokenwire.name" $ }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- . | nindent 2 }}
{{- end }}
