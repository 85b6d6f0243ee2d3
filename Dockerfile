# muster with CUDA's torch, for Kubernetes or `docker run --gpus all`. No image has been built from this file yet.
#
#   docker build -t REGISTRY/muster:TAG .
FROM python:3.12-slim-bookworm

# Triton compiles its launchers with gcc. NCCL reaches InfiniBand through libibverbs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY muster /src/muster
RUN pip install --no-cache-dir /src && rm -rf /src

RUN useradd --create-home --uid 1000 muster
USER 1000
WORKDIR /home/muster
# Without the last, Ray would run the ranks at nice 15, which only root can undo.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
CMD ["muster", "check-env"]
