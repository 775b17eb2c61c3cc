#!/bin/sh
# List the models, then stream a reply as server-sent events. Ctrl-C stops the model.
set -eu
url=${TOKENWIRE_URL:-http://127.0.0.1:8000}
auth="Authorization: Bearer ${TOKENWIRE_API_KEY:-none}"

curl --silent --show-error --fail-with-body --header "$auth" "$url/v1/models"
printf '\nAsk: '
read -r question
escaped=$(printf '%s' "$question" | tr '\t' ' ' | sed 's/["\\]/\\&/g')

curl --silent --show-error --fail-with-body --no-buffer --header "$auth" \
  --header "Content-Type: application/json" --data @- "$url/v1/chat/completions" <<JSON
{"messages": [{"role": "user", "content": "$escaped"}], "max_tokens": 200, "stream": true}
JSON
