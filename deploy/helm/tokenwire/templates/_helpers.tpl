{{- define "tokenwire.name" -}}
{{ contains "tokenwire" .Release.Name | ternary .Release.Name (print .Release.Name "-tokenwire") | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* Takes the root and a component's name. */}}
{{- define "tokenwire.labels" -}}
app.kubernetes.io/name: tokenwire
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}

{{/* The keys of the Secret that hold a Redis's URL, as a JSON list. */}}
{{- define "tokenwire.cells" -}}
{{ .Values.redis.cells | default (list .Values.redis.key) | toJson }}
{{- end }}

{{/* Each worker group in each of its cells, with its defaults filled in, as YAML. */}}
{{- define "tokenwire.groups" -}}
{{- $groups := dict }}
{{- $cells := include "tokenwire.cells" . | fromJsonArray }}
{{- range $name, $given := required "workers: give at least one group, with its model" (.Values.workers | default nil) }}
  {{- $group := mergeOverwrite (deepCopy $.Values.workerDefaults) (deepCopy $given) }}
  {{- $model := required (printf "workers.%s.model is required" $name) $group.model }}
  {{- if hasKey $group.settings "served_name" }}
    {{- fail (printf "workers.%s: give servedName, which gateways need too, in place of the setting" $name) }}
  {{- end }}
  {{- $_ := set $group "servedName" ($group.servedName | default $model) }}
  {{- $_ := set $group "cells" ($group.cells | default $cells) }}
  {{- if and $group.autoscaling.enabled (not $group.autoscaling.minReplicas) (lt (len $group.cells) (len $cells)) }}
    {{- fail (printf "workers.%s: to scale from zero it must be in every cell, since a request may wait in any" $name) }}
  {{- end }}
  {{- range $cell := $group.cells }}
    {{- if not (has $cell $cells) }}
      {{- fail (printf "workers.%s.cells: %s is not in redis.cells" $name $cell) }}
    {{- end }}
    {{- /* The cell of redis.key adds nothing to a name, so a second cell replaces no worker. */}}
    {{- $own := eq $cell $.Values.redis.key | ternary $name (printf "%s-%s" $name $cell) }}
    {{- if or (hasKey $groups $own) (not (regexMatch "^[a-z0-9-]{0,23}[a-z0-9]$" $own)) }}
      {{- fail (printf "workers.%s in cell %s: the name %s must be unique, and at most 24 of a-z, 0-9 and -" $name $cell $own) }}
    {{- end }}
    {{- $_ := set $groups $own (merge (dict "cell" $cell "name" $name) $group) }}
  {{- end }}
{{- end }}
{{- toYaml $groups }}
{{- end }}

{{/* Takes the root, a role's values, the settings that the chart gives that role, and its cells. */}}
{{- define "tokenwire.container" -}}
{{- $values := (first .).Values }}
{{- $role := index . 1 }}
{{- $cells := last . -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
env:
  {{- $references := list }}
  {{- range $index, $cell := $cells }}
  {{- $variable := eq (len $cells) 1 | ternary "TOKENWIRE_REDIS_URL" (print "CELL_URL_" $index) }}
  {{- $references = append $references (printf "$(%s)" $variable) }}
  - name: {{ $variable }}
    valueFrom:
      secretKeyRef: {name: {{ quote $values.redis.secret }}, key: {{ quote $cell }}}
  {{- end }}
  {{- if gt (len $cells) 1 }}
  - name: TOKENWIRE_REDIS_URL
    value: {{ join " " $references | quote }}
  {{- end }}
  {{- range $name, $value := mergeOverwrite (deepCopy $values.settings) (index . 2) $role.settings }}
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
