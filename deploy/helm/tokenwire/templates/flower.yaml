{{- if .Values.flower.enabled }}
{{- $flower := .Values.flower }}
{{- $cells := include "tokenwire.cells" . | fromJsonArray }}
{{- $cell := $flower.cell | default (first $cells) }}
{{- if not (has $cell $cells) }}{{ fail (printf "flower.cell: %s is not in redis.cells" $cell) }}{{ end }}
{{- $component := list . "flower" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tokenwire.name" . }}-flower
  labels: {{- include "tokenwire.labels" $component | nindent 4 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "tokenwire.labels" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tokenwire.labels" $component | nindent 8 }}
      annotations: {{ toJson $flower.podAnnotations }}
    spec:
      {{- include "tokenwire.pod" (list . $flower) | nindent 6 }}
      containers:
        - name: flower
          image: {{ .Values.images.gateway | quote }}
          command: [tokenwire, flower, --flower-host, 0.0.0.0, --flower-port, "5555"]
          ports: [{name: http, containerPort: 5555}]
          {{- include "tokenwire.container" (list . $flower dict (list $cell)) | nindent 10 }}
            - name: TOKENWIRE_FLOWER_AUTH
              valueFrom:
                secretKeyRef: {name: {{ quote $flower.secret }}, key: {{ quote $flower.key }}}
          resources: {{- toYaml $flower.resources | nindent 12 }}
          readinessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthcheck, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts: {{ toJson .Values.volumeMounts }}
      volumes: {{ toJson .Values.volumes }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tokenwire.name" . }}-flower
  labels: {{- include "tokenwire.labels" $component | nindent 4 }}
spec:
  selector: {{- include "tokenwire.labels" $component | nindent 4 }}
  ports: [{name: http, port: 5555, targetPort: http}]
{{- end }}
