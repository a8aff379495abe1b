# One image for the API, the workers and the migration step. PyPI's torch brings its own CUDA libraries.
FROM python:3.12-slim

# torch.compile builds its kernels' launchers with a C++ compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# Torch goes in a layer of its own, so that a change to the source does not fetch it again.
ARG TORCH_INDEX=https://pypi.org/simple
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt --no-deps --index-url "$TORCH_INDEX" torch \
    && pip install --no-cache-dir --constraint /src/constraints.txt torch
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[postgres,s3]'

RUN groupadd --gid 10001 megatune \
    && useradd --create-home --uid 10001 --gid 10001 megatune \
    && install -d -o megatune -g megatune /data /models
USER 10001:10001
WORKDIR /data
ENV MEGATUNE_DATA_DIR=/data HF_HOME=/data/huggingface TORCHINDUCTOR_CACHE_DIR=/data/compiled PYTHONUNBUFFERED=1

EXPOSE 8000
CMD ["megatune", "serve", "--host", "0.0.0.0"]
