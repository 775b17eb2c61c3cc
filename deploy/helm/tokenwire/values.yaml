# docs/kubernetes.md explains these. A `secret` is the name of a Secret that you have made.

images:  # the Dockerfile's targets, which you build and push
  gateway: tokenwire-gateway:0.1.0
  worker: tokenwire-worker:0.1.0
  upstream: tokenwire-upstream:0.1.0
  pullSecrets: []

redis:
  secret: tokenwire-redis
  key: url
  cells: []  # for several Redis servers: the Secret's keys that hold their URLs, such as [url, b, c]

keys:
  secret: tokenwire-keys  # "" for none; then gateway.settings needs allow_anonymous
  key: keys.toml

# `settings` are those of docs/settings.md, by their names. `env` is as a container takes it.
# These four go to every role.
settings:
  log_format: json
env: []
volumes: []  # for files such as a CA's certificate or a chat template
volumeMounts: []

gateway:
  replicas: 2
  drainSeconds: 25
  service: {type: ClusterIP, port: 8000, annotations: {}}
  settings: {}
  env: []
  resources:
    requests: {cpu: 500m, memory: 256Mi}
  pod: {}  # further fields of the pod's spec, such as nodeSelector and tolerations
  podAnnotations: {}

# A group for each model, under a short name. Each takes the fields of `workerDefaults`.
# A worker sees what kind of model it has, so one that embeds or reranks is a group like any other.
workers: {}
#  chat: {model: Qwen/Qwen3-8B}
#  embed: {model: sentence-transformers/all-MiniLM-L6-v2, gpus: 0}
#  rerank: {model: cross-encoder/ms-marco-MiniLM-L6-v2, gpus: 0}

workerDefaults:
  model: ""  # a hub name, or a folder on the cache's volume
  servedName: ""  # what clients ask for; the model's name by default
  cells: []  # those of redis.cells in which it runs; all by default
  replicas: 1  # in each of its cells, like minReplicas and maxReplicas
  gpus: 1  # for each pod
  gpuResource: nvidia.com/gpu
  upstream:
    url: ""  # a vLLM or llama-server that decodes in the worker's place
    secret: ""  # holds its API key
    key: api-key
    engine: {}  # a container that serves `url` on the pod's loopback, and gets the GPUs
  startSeconds: 1800  # to download and load the model
  drainSeconds: 300
  # Replacing a pod needs no spare GPU. If you have one, swap these two.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  cacheClaim: ""  # a PersistentVolumeClaim for downloads; without one each pod downloads anew
  autoscaling:  # needs KEDA, and monitoring.prometheusUrl
    enabled: false
    minReplicas: 0
    maxReplicas: 4
    generationsPerWorker: 32  # running and waiting
    idleSeconds: 600  # before a worker is taken away
  image: ""
  settings: {}
  env: []
  resources: {}
  pod: {}
  podAnnotations: {}

flower:
  enabled: false
  cell: ""  # the one that it watches; the first by default
  secret: tokenwire-flower  # holds user:password
  key: auth
  settings: {}
  env: []
  resources: {}
  pod: {}
  podAnnotations: {}

monitoring:
  prometheusUrl: ""  # where autoscaling reads the queues
  # The rest needs the Prometheus Operator.
  podMonitor: false
  rules: ""  # --set-file monitoring.rules=deploy/alerts.yml
  labels: {}  # by which your Prometheus selects those two
