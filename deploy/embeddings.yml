# An embedding model and a reranker beside the chat model: see docs/embeddings.md.
#   docker compose -f docker-compose.yml -f deploy/embeddings.yml up

# What .env says of the chat model must not apply to these.
x-environment: &environment
  TOKENWIRE_DEVICE: cpu
  TOKENWIRE_SERVED_NAME: ""
  TOKENWIRE_ALIASES: ""
  TOKENWIRE_UPSTREAM: ""
  TOKENWIRE_QUANTIZE: "off"
  TOKENWIRE_SPLIT_CONTEXT: "false"

services:
  embedder:
    extends: {file: docker-compose.yml, service: worker}
    deploy: !reset null
    environment:
      <<: *environment
      TOKENWIRE_MODEL: ${EMBEDDING_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
  reranker:
    extends: {file: docker-compose.yml, service: worker}
    deploy: !reset null
    environment:
      <<: *environment
      TOKENWIRE_MODEL: ${RERANKING_MODEL:-cross-encoder/ms-marco-MiniLM-L6-v2}
