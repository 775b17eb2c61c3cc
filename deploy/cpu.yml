# docker compose -f docker-compose.yml -f deploy/cpu.yml up
services:
  worker:
    environment:
      TOKENWIRE_DEVICE: cpu
    deploy: !reset null
