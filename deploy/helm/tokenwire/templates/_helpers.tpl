{{- define "tokenwire.name" -}}
{{ contains "tokenwire" .Release.Name | ternary .Release.Name (print .Release.Name "-tokenwire") | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* Takes the root and a component's name. */}}
{{- define "tokenwire.labels" -}}
app.kubernetes.io/name: tokenwire
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}

{{/* The worker groups with their defaults filled in, as YAML. */}}
{{- define "tokenwire.groups" -}}
{{- $groups := dict }}
{{- range $name, $given := required "workers: give at least one group, with its model" (.Values.workers | default nil) }}
  {{- $group := mergeOverwrite (deepCopy $.Values.workerDefaults) (deepCopy $given) }}
  {{- $model := required (printf "workers.%s.model is required" $name) $group.model }}
  {{- if hasKey $group.settings "served_name" }}
    {{- fail (printf "workers.%s: give servedName, which gateways need too, in place of the setting" $name) }}
  {{- end }}
  {{- $_ := set $groups $name (set $group "servedName" ($group.servedName | default $model)) }}
{{- end }}
{{- toYaml $groups }}
{{- end }}

{{/* Takes the root, a role's values, and the settings that the chart gives that role. */}}
{{- define "tokenwire.container" -}}
{{- $values := (first .).Values }}
{{- $role := index . 1 -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
env:
  - name: TOKENWIRE_REDIS_URL
    valueFrom:
      secretKeyRef: {name: {{ $values.redis.secret | quote }}, key: {{ $values.redis.key | quote }}}
  {{- range $name, $value := mergeOverwrite (deepCopy $values.settings) (last .) $role.settings }}
  - name: TOKENWIRE_{{ upper $name }}
    {{- /* toJson, since Helm would write a large number as 1e+06. */}}
    value: {{ kindIs "slice" $value | ternary (join "," $value) (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
  {{- end }}
  {{- with concat $values.env $role.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* Takes the root and a role's values. */}}
{{- define "tokenwire.pod" -}}
{{- range $field := list "volumes" "containers" "initContainers" "terminationGracePeriodSeconds" }}
  {{- if hasKey (last $).pod $field }}{{ fail (printf "pod.%s is the chart's own; see its values.yaml" $field) }}{{ end }}
{{- end }}
{{- $spec := dict "automountServiceAccountToken" false }}
{{- /* A Service named tokenwire would set TOKENWIRE_PORT. */}}
{{- $_ := set $spec "enableServiceLinks" false }}
{{- /* As process 1, a role that is still starting would not hear SIGTERM. */}}
{{- $_ := set $spec "shareProcessNamespace" true }}
{{- $_ := set $spec "securityContext" (dict "fsGroup" 1000 "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault")) }}
{{- with (first .).Values.images.pullSecrets }}{{ $_ := set $spec "imagePullSecrets" . }}{{ end }}
{{- toYaml (mergeOverwrite $spec (last .).pod) }}
{{- end }}

{{/* Takes the root and a component's name. Pods leave one by one, so streams have somewhere to go. */}}
{{- define "tokenwire.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "tokenwire.name" (first .) }}-{{ last . }}
  labels: {{- include "tokenwire.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tokenwire.labels" . | nindent 6 }}
{{- end }}
