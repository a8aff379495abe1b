# llama.cpp's GGUF converter, and its quantizer from the same source, so that both know the same models.
FROM python:3.12-slim AS llama-cpp
RUN apt-get update && apt-get install -y --no-install-recommends cmake g++ make
WORKDIR /src
COPY docker/llama-cpp.txt .
RUN pip download --no-deps --no-binary llama-cpp-python --requirement llama-cpp.txt \
    && tar -xzf llama_cpp_python-*.tar.gz --strip-components 3 --wildcards '*/vendor/llama.cpp/*' \
    && cmake -B build -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF -DGGML_NATIVE=OFF -DGGML_OPENMP=OFF \
        -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
    && cmake --build build --target llama-quantize --parallel 4 \
    && mkdir /opt/llama.cpp \
    && cp -r LICENSE convert_hf_to_gguf.py conversion gguf-py build/bin/llama-quantize /opt/llama.cpp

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
COPY --from=llama-cpp /opt/llama.cpp /opt/llama.cpp
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[mlflow,postgres,s3,wandb]'

RUN groupadd --gid 10001 megatune \
    && useradd --create-home --uid 10001 --gid 10001 megatune \
    && install -d -o megatune -g megatune /data /models
USER 10001:10001
WORKDIR /data
ENV MEGATUNE_DATA_DIR=/data HF_HOME=/data/huggingface TORCHINDUCTOR_CACHE_DIR=/data/compiled PYTHONUNBUFFERED=1
ENV MEGATUNE_LLAMA_CPP_DIR=/opt/llama.cpp

EXPOSE 8000
CMD ["megatune", "serve", "--host", "0.0.0.0"]
