{{- range $name, $group := include "tokenwire.groups" . | fromYaml }}
{{- $component := list $ (print "worker-" $name) }}
{{- $fullName := printf "%s-worker-%s" (include "tokenwire.name" $) $name }}
{{- $upstream := $group.upstream }}
{{- $gpus := dict }}
{{- if $group.gpus }}{{ $gpus = dict "limits" (dict $group.gpuResource $group.gpus) }}{{ end }}
{{- $settings := dict "model" $group.model "served_name" $group.servedName "health_file" "/tmp/healthy" }}
{{- if $upstream.url }}
  {{- $_ := set $settings "upstream" $upstream.url }}
{{- else if $group.gpus }}
  {{- /* Left to choose, a worker that can't reach its GPU would crawl on the CPU. */}}
  {{- $_ := set $settings "device" "cuda" }}
{{- end }}
{{- /* A worker touches this file for as long as its engine makes progress. */}}
{{- $healthy := dict "exec" (dict "command" (list "sh" "-c" "find /tmp/healthy -mmin -0.25 | grep -q .")) "timeoutSeconds" 5 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $fullName }}
  labels: {{- include "tokenwire.labels" $component | nindent 4 }}
spec:
  {{- if not $group.autoscaling.enabled }}
  replicas: {{ $group.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $group.startSeconds $group.drainSeconds 300 }}
  strategy:
    rollingUpdate: {{- toYaml $group.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- include "tokenwire.labels" $component | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tokenwire.labels" $component | nindent 8 }}
      annotations: {{ toJson $group.podAnnotations }}
    spec:
      {{- include "tokenwire.pod" (list $ $group) | nindent 6 }}
      terminationGracePeriodSeconds: {{ $group.drainSeconds }}
      {{- if $upstream.engine }}
      {{- /* A sidecar: it is up before the worker starts, and stays until the worker has drained. */}}
      initContainers: {{- include "tokenwire.engine" (list $group.name $group $gpus) | nindent 8 }}
      {{- end }}
      containers:
        - name: worker
          image: {{ $group.image | default (empty $upstream.url | ternary $.Values.images.worker $.Values.images.upstream) | quote }}
          command: [tokenwire, worker]
          {{- include "tokenwire.container" (list $ $group $settings (list $group.cell)) | nindent 10 }}
            - {name: TRITON_CACHE_DIR, value: /home/tokenwire/.cache/triton}
            {{- with $upstream.secret }}
            - name: TOKENWIRE_UPSTREAM_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: {{ quote $upstream.key }}}
            {{- end }}
          resources: {{- mergeOverwrite (empty $upstream.url | ternary $gpus dict) $group.resources | toYaml | nindent 12 }}
          startupProbe:
            {{- toYaml $healthy | nindent 12 }}
            periodSeconds: 5
            failureThreshold: {{ div $group.startSeconds 5 }}
          readinessProbe: {{- toYaml $healthy | nindent 12 }}
          livenessProbe:
            {{- toYaml $healthy | nindent 12 }}
            failureThreshold: 12
          volumeMounts: {{ append $.Values.volumeMounts (dict "name" "cache" "mountPath" "/home/tokenwire/.cache") | toJson }}
      volumes:
        - name: cache
          {{- if $group.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote $group.cacheClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- if $upstream.engine }}
        - {name: shm, emptyDir: {medium: Memory}}
        {{- end }}
        {{- range $.Values.volumes }}
        - {{ toJson . }}
        {{- end }}
---
{{ include "tokenwire.disruptionBudget" $component }}
{{- if $upstream.engine }}
---
{{- /* vLLM opens further ports, which --host doesn't govern. Nothing needs to call this pod. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $fullName }}
  labels: {{- include "tokenwire.labels" $component | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenwire.labels" $component | nindent 6 }}
  policyTypes: [Ingress]
{{- end }}
{{- with $group.autoscaling }}
{{- if .enabled }}
{{- $series := printf "{model=%q,namespace=%q}" $group.servedName $.Release.Namespace }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $fullName }}
  labels: {{- include "tokenwire.labels" $component | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $fullName }}}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  pollingInterval: 5
  cooldownPeriod: {{ .idleSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ min .idleSeconds 3600 }}}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "autoscaling needs monitoring.prometheusUrl" $.Values.monitoring.prometheusUrl | quote }}
        {{- /* Every gateway reports the whole pool. The queue alone would fall to zero under a load that is met. */}}
        query: {{ printf "max(tokenwire_queue_depth%s + tokenwire_running%s)" $series $series | quote }}
        {{- /* Each cell's Deployment reads that same figure, and is to take its share. */}}
        threshold: {{ mulf .generationsPerWorker (len $group.cells) | quote }}
        {{- /* A scrape that fails must not read as an idle pool. */}}
        ignoreNullValues: "false"
{{- end }}
{{- end }}
{{- end }}
