# docker compose -f docker-compose.yml -f deploy/cpu.yml up
services:
  worker:
    build:
      args: {TORCH_INDEX: "${TORCH_INDEX:-}"}
    environment:
      TOKENWIRE_DEVICE: cpu
    deploy: !reset null
