{{- $gateway := .Values.gateway }}
{{- $component := list . "gateway" }}
{{- $models := list }}
{{- range include "tokenwire.groups" . | fromYaml }}{{ $models = append $models .servedName }}{{ end }}
{{- $settings := dict "drain_timeout" $gateway.drainSeconds "expected_models" (uniq $models) }}
{{- $volumes := .Values.volumes }}
{{- $mounts := .Values.volumeMounts }}
{{- if .Values.keys.secret }}
  {{- /* The whole folder: a file mounted by subPath is never updated. */}}
  {{- $mounts = append $mounts (dict "name" "keys" "mountPath" "/etc/tokenwire" "readOnly" true) }}
  {{- $volumes = append $volumes (dict "name" "keys" "secret" (dict "secretName" .Values.keys.secret)) }}
  {{- $_ := set $settings "keys_file" (print "/etc/tokenwire/" .Values.keys.key) }}
{{- else }}
  {{- /* Without keys, a gateway answers only under names that it has been told. */}}
  {{- $service := printf "%s.%s" (include "tokenwire.name" .) .Release.Namespace }}
  {{- $_ := set $settings "allowed_hosts" (list (include "tokenwire.name" .) $service (print $service ".svc") (print $service ".svc.cluster.local")) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tokenwire.name" . }}-gateway
  labels: {{- include "tokenwire.labels" $component | nindent 4 }}
spec:
  replicas: {{ $gateway.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "tokenwire.labels" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tokenwire.labels" $component | nindent 8 }}
      annotations: {{ toJson $gateway.podAnnotations }}
    spec:
      {{- include "tokenwire.pod" (list . $gateway) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $gateway.drainSeconds 15 }}
      containers:
        - name: gateway
          image: {{ .Values.images.gateway | quote }}
          command: [tokenwire, gateway, --host, 0.0.0.0, --port, "8000"]
          ports: [{name: http, containerPort: 8000}]
          {{- include "tokenwire.container" (list . $gateway $settings (include "tokenwire.cells" . | fromJsonArray)) | nindent 10 }}
          resources: {{- toYaml $gateway.resources | nindent 12 }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 90
          {{- /* Not /ready, which fails with no worker: no request could then queue and bring one. */}}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          {{- /* It takes new calls until the Service has stopped sending them. */}}
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          volumeMounts: {{ toJson $mounts }}
      volumes: {{ toJson $volumes }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tokenwire.name" . }}
  labels: {{- include "tokenwire.labels" $component | nindent 4 }}
  annotations: {{- toYaml $gateway.service.annotations | nindent 4 }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- include "tokenwire.labels" $component | nindent 4 }}
  ports: [{name: http, port: {{ $gateway.service.port }}, targetPort: http}]
---
{{ include "tokenwire.disruptionBudget" $component }}
