# docs/deployment.md explains this file and its variants in deploy/.
name: tokenwire

x-role: &role
  env_file: .env
  init: true
  restart: unless-stopped
  depends_on:
    redis: {condition: service_healthy}

# Each role gets back only the secrets that it needs.
x-environment: &environment
  TOKENWIRE_API_KEYS: ""
  TOKENWIRE_FLOWER_AUTH: ""
  HF_TOKEN: ""
  TOKENWIRE_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0

services:
  redis:
    image: redis:7.4
    # With any other policy a full Redis would drop parts of live generations.
    command: [redis-server, --port, "6379", --requirepass, "${REDIS_PASSWORD:?set it in .env}",
              --appendonly, "yes", --save, "", --maxmemory, 2gb, --maxmemory-policy, noeviction]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    volumes: [redis:/data]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, redis-cli -p 6379 ping | grep -q PONG]
      interval: 2s

  # Takes deleted and expired prompts off the disk.
  eraser:
    image: redis:7.4
    command: [sh, /etc/tokenwire/rewrite-aof.sh, -h, redis, -p, "6379"]
    user: redis
    init: true
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    volumes: [redis:/data, ./deploy/rewrite-aof.sh:/etc/tokenwire/rewrite-aof.sh:ro]
    restart: unless-stopped
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      test: [CMD-SHELL, "redis-cli -h redis -p 6379 info persistence
              | grep -cE '^aof_(rewrites:[1-9]|last_bgrewrite_status:ok)' | grep -q 2"]
      interval: 10s
      retries: 120  # a Redis that has restarted waits up to 15 minutes for its first rewrite

  gateway:
    <<: *role
    build: {context: ., target: gateway}
    command: [tokenwire, gateway, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *environment
      TOKENWIRE_API_KEYS: ${TOKENWIRE_API_KEYS:?set it in .env}
    deploy: {replicas: 2}
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 5s

  worker:
    <<: *role
    build:
      context: .
      target: worker
      args: {TORCH_INDEX: "${TORCH_INDEX:-}"}
    command: [tokenwire, worker]
    environment:
      <<: *environment
      HF_TOKEN: "${HF_TOKEN:-}"
      # Not auto, which would serve from the CPU, and look healthy, if torch found no GPU.
      TOKENWIRE_DEVICE: "${TOKENWIRE_DEVICE:-cuda}"
      TRITON_CACHE_DIR: /home/tokenwire/.cache/triton
      TOKENWIRE_HEALTH_FILE: /tmp/healthy
      # Every replica sees all GPUs, and takes the first that has no worker.
      TOKENWIRE_GPU_LOCKS: /home/tokenwire/.cache/gpus
    volumes: [models:/home/tokenwire/.cache]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    # The last worker of a model finishes its streams before it leaves.
    stop_grace_period: 5m
    healthcheck:
      test: [CMD-SHELL, find /tmp/healthy -mmin -0.25 | grep -q .]
      interval: 5s
      start_period: 30m

  proxy:
    image: nginxinc/nginx-unprivileged:1.28-alpine
    command: [nginx, -e, stderr, -c, /etc/nginx/tokenwire.conf]
    volumes: [./deploy/nginx.conf:/etc/nginx/tokenwire.conf:ro]
    ports: ["${PUBLISH:-8000}:8080"]
    restart: unless-stopped
    depends_on:
      gateway: {condition: service_healthy}
    stop_grace_period: 30s
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:8080/health"]
      interval: 5s

  flower:
    <<: *role
    build: {context: ., target: gateway}
    command: [tokenwire, flower, --flower-host, 0.0.0.0, --flower-port, "5555"]
    environment:
      <<: *environment
      TOKENWIRE_FLOWER_AUTH: ${TOKENWIRE_FLOWER_AUTH:?set it in .env}
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:5555/healthcheck')"]
      interval: 10s

volumes:
  redis:
  models:
