# docker compose -f docker-compose.yml -f deploy/vllm.yml up
# vLLM has the GPUs and decodes. The worker has neither a GPU nor torch. See docs/upstream.md.
services:
  vllm:
    image: vllm/vllm-openai:${VLLM_VERSION:-v0.32.0}
    entrypoint: [vllm, serve]
    command: ["${TOKENWIRE_MODEL:?set it in .env}", --port, "8000",
              --tensor-parallel-size, "${VLLM_GPUS:-1}", --enable-prompt-tokens-details,
              --disable-access-log-for-endpoints, "/health,/v1/models"] # asked every second
    environment:
      HF_TOKEN: "${HF_TOKEN:-}"
      VLLM_NO_USAGE_STATS: "1"
    volumes: [vllm:/root/.cache]
    # vLLM's key covers only some of its routes, and none of its other ports.
    networks: [engine]
    ipc: host # its processes share tensors in memory
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 5s
      start_period: 30m

  worker:
    build: {target: upstream}
    environment:
      TOKENWIRE_UPSTREAM: http://vllm:8000
      TOKENWIRE_DEVICE: auto
      TOKENWIRE_GPU_LOCKS: ""
    networks: [default, engine]
    depends_on:
      vllm: {condition: service_healthy}
    deploy: !reset null

networks:
  engine:

volumes:
  vllm:
