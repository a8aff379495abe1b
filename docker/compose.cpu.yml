# For a machine without a GPU: docker compose -f docker-compose.yml -f docker/compose.cpu.yml up
x-cpu-build: &cpu-build
  build:
    args:
      TORCH_INDEX: https://download.pytorch.org/whl/cpu

services:
  api: *cpu-build
  migrate: *cpu-build
  worker:
    <<: *cpu-build
    command: [megatune, worker, --device, cpu]
    deploy: !reset {}
