# The API, one GPU worker, Redis and PostgreSQL. See docs/deployment.md.
name: megatune

x-megatune: &megatune
  build:
    context: .
    dockerfile: docker/Dockerfile
    args:
      TORCH_INDEX: ${TORCH_INDEX:-https://pypi.org/simple}
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  volumes:
    - data:/data
    - ${MEGATUNE_MODELS_DIR:-models}:/models:ro
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

x-settings: &settings
  MEGATUNE_DATA_DIR: /data
  MEGATUNE_MODELS_DIR: /models
  MEGATUNE_DATABASE_URL: postgresql://megatune:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/megatune
  MEGATUNE_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
  MEGATUNE_ALLOW_PYTHON_GRADERS: ${MEGATUNE_ALLOW_PYTHON_GRADERS:-false}
  MEGATUNE_TRUST_REMOTE_CODE: ${MEGATUNE_TRUST_REMOTE_CODE:-false}
  MEGATUNE_LLAMA_CPP_DIR: ${MEGATUNE_LLAMA_CPP_DIR:-/opt/llama.cpp} # in the container
  MEGATUNE_ALLOW_HUB_PUSH: ${MEGATUNE_ALLOW_HUB_PUSH:-false}
  MEGATUNE_JUDGES: ${MEGATUNE_JUDGES:-}
  JUDGE_API_KEY: ${JUDGE_API_KEY:-} # add a line like this for each other variable that an api_key_env names
  HF_TOKEN: ${HF_TOKEN:-}

x-healthcheck: &healthcheck
  interval: 30s
  timeout: 20s
  start_period: 2m
  start_interval: 2s

services:
  api:
    <<: *megatune
    command: [megatune, serve, --no-worker, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *settings
      MEGATUNE_API_KEY: ${MEGATUNE_API_KEY:?set it in .env}
      MEGATUNE_WEBHOOK_HOSTS: ${MEGATUNE_WEBHOOK_HOSTS:-}
      WANDB_API_KEY: ${WANDB_API_KEY:-}
      WANDB_BASE_URL: ${WANDB_BASE_URL:-}
      WANDB_MODE: ${WANDB_MODE:-}
      WANDB_ERROR_REPORTING: ${WANDB_ERROR_REPORTING:-}
      MLFLOW_TRACKING_URI: ${MLFLOW_TRACKING_URI:-}
      MLFLOW_TRACKING_TOKEN: ${MLFLOW_TRACKING_TOKEN:-}
      MLFLOW_TRACKING_USERNAME: ${MLFLOW_TRACKING_USERNAME:-}
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_TRACKING_PASSWORD:-}
      MLFLOW_DISABLE_TELEMETRY: ${MLFLOW_DISABLE_TELEMETRY:-}
    stop_grace_period: 1m # on SIGTERM it sends the webhooks and curves that are due
    ports:
      - ${MEGATUNE_PUBLISH:-127.0.0.1:8000}:8000
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz')"]

  worker:
    <<: *megatune
    command: [megatune, worker]
    environment: *settings
    stop_grace_period: 30m # on SIGTERM it finishes a step and writes a checkpoint, which can be 200 GB
    ulimits:
      memlock: -1 # the weights are pinned in host memory
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -m, megatune_worker.health]

  migrate:
    <<: *megatune
    command: [megatune, migrate]
    environment: *settings
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:17
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: megatune
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *healthcheck
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, megatune]

  redis: # lost messages are sent again from the database, so it keeps nothing on disk
    image: redis:7
    user: redis
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    healthcheck:
      <<: *healthcheck
      test: [CMD-SHELL, redis-cli ping | grep PONG]

volumes:
  data:
  models:
  postgres:
