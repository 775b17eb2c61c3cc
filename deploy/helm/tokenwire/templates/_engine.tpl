{{/*
A list of one container: the engine beside a worker. Takes the group's name, its values and its GPUs.
It listens on loopback alone, since vLLM's key covers only some of its routes.
*/}}
{{- define "tokenwire.engine" -}}
{{- $field := printf "workers.%s.upstream" (first .) }}
{{- $group := index . 1 }}
{{- $given := $group.upstream.engine }}
{{- $address := (urlParse $group.upstream.url).host }}
{{- if not (regexMatch `^(127\.0\.0\.1|localhost):[0-9]+$` $address) }}
  {{- fail (printf "%s.url must be http://127.0.0.1 and the port on which the engine listens" $field) }}
{{- end }}
{{- $line := concat ($given.command | default list) ($given.args | default list) | join " " }}
{{- if and (regexMatch `^\S*sh( -\S+)* -\w*c ` $line) (not (regexMatch `--host[= ]127\.0\.0\.1` $line)) }}
  {{- fail (printf "%s.engine is started by a shell, so its script must say --host 127.0.0.1" $field) }}
{{- end }}
{{- range $probe := list "startupProbe" "readinessProbe" "livenessProbe" }}
  {{- if or (dig $probe "httpGet" "" $given) (dig $probe "tcpSocket" "" $given) }}
    {{- fail (printf "%s.engine.%s must be an exec probe: the kubelet can't reach loopback" $field $probe) }}
  {{- end }}
{{- end }}
{{- $health := list "curl" "-fsS" "--noproxy" "*" (printf "http://%s/health" $address) }}
{{- $engine := dict "name" "engine" "restartPolicy" "Always" "resources" (last .) }}
{{- $_ := set $engine "startupProbe" (dict "exec" (dict "command" $health) "timeoutSeconds" 5 "periodSeconds" 5 "failureThreshold" (div $group.startSeconds 5)) }}
{{- $_ := set $engine "livenessProbe" (dict "exec" (dict "command" $health) "timeoutSeconds" 10 "failureThreshold" 12) }}
{{- $_ := set $engine "volumeMounts" (list (dict "name" "cache" "subPath" "engine" "mountPath" "/root/.cache") (dict "name" "shm" "mountPath" "/dev/shm")) }}
{{- $engine = mergeOverwrite $engine $given }}
{{- /* Last, so that it wins over a --host among the given ones. */}}
{{- $_ := set $engine "args" (concat ($given.args | default list) (list "--host" "127.0.0.1")) }}
{{- list $engine | toYaml }}
{{- end }}
