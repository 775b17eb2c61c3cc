#!/bin/sh
# Redis's append-only file keeps deleted and expired prompts until it is rewritten, which Redis
# itself does only once the file is large. Run this in Redis's folder, with redis-cli's options.
set -eu
trap 'kill $! 2>/dev/null; exit 0' INT TERM

while :; do
  # What a rewrite leaves behind when Redis is killed in the middle of it.
  find . -maxdepth 1 -name 'temp-*' -mmin +15 -delete
  # Among many keys an expired one can linger for hours, and be written again. A scan drops it.
  redis-cli -e "$@" --scan >/dev/null
  redis-cli -e "$@" bgrewriteaof
  sleep 900 &
  wait $!
done
