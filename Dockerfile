# docs/scale.md shows how to build and run this image.
# The devel variant, because DeepSpeed asks nvcc for its version on import. Its CUDA is that of torch's wheel.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

# NCCL reaches InfiniBand and RoCE through libibverbs and its drivers, and falls back to sockets without them.
# Ubuntu withdraws a package's old versions, so pinning these would break the build within months.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ python3 python3-dev python3-venv \
        ibverbs-providers ibverbs-utils libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH
WORKDIR /opt/opsd
COPY requirements-docker.txt ./
RUN python3 -m venv /opt/venv \
    && pip install --no-cache-dir --no-deps --requirement requirements-docker.txt

COPY LICENSE pyproject.toml README.md train.py ./
COPY configs configs
COPY opsd opsd
RUN pip install --no-cache-dir --no-deps . && pip check

# Open to all, so that `docker run --user` can write to a new volume too.
RUN useradd --create-home --uid 10001 opsd \
    && install --directory --mode 1777 /cache /workspace /workspace/runs
ENV USER=opsd \
    HF_HOME=/cache/huggingface \
    XDG_CACHE_HOME=/cache \
    MPLCONFIGDIR=/cache/matplotlib \
    TORCH_EXTENSIONS_DIR=/cache/torch_extensions \
    TRITON_CACHE_DIR=/cache/triton \
    TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
USER 10001
WORKDIR /workspace
VOLUME ["/cache", "/workspace/runs"]
CMD ["opsd", "train", "--config", "opsd.yaml"]
