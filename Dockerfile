# One image runs every service. By default it is for the CPU and carries no CUDA; `--build-arg DEVICE=gpu` is for NVIDIA.
ARG DEVICE=cpu

FROM python:3.12-slim AS base
ENV PATH=/opt/kvrelay/bin:$PATH PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/kvrelay
WORKDIR /src
COPY constraints.txt ./

# torch has a layer of its own, so that a change to the source does not download it again.
FROM base AS cpu
RUN pip install -c constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch

# torch's default build brings Triton, which needs a C compiler at run time, and CUDA 13, which needs driver 580.
# For an older one: `--build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126`.
FROM base AS gpu
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ARG TORCH_INDEX
RUN pip install -c constraints.txt ${TORCH_INDEX:+--extra-index-url $TORCH_INDEX} torch
# As in NVIDIA's images. Some clusters mount the driver in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib

FROM ${DEVICE}
COPY pyproject.toml README.md LICENSE ./
COPY kvrelay kvrelay
# In a checkout these two are links, which Windows does not keep.
COPY services kvrelay/services
COPY shared kvrelay/shared
RUN pip install -c constraints.txt '.[tracing]'

RUN groupadd --gid 10001 kvrelay && useradd --uid 10001 --gid 10001 --home-dir /var/lib/kvrelay kvrelay
# A new volume takes its owner from the folder that it is mounted on. These stay empty: Docker fails at random when
# several containers fill one volume from their image.
RUN mkdir -p /var/lib/kvrelay/models /var/lib/kvrelay/pages /var/lib/kvrelay/keys /var/lib/kvrelay/arena \
    && chown -R 10001:10001 /var/lib/kvrelay
USER 10001:10001
WORKDIR /var/lib/kvrelay
ENV HF_HOME=/var/lib/kvrelay/models KVRELAY_HOST=0.0.0.0 KVRELAY_BACKEND=file:///var/lib/kvrelay/pages
EXPOSE 50051 8000
ENTRYPOINT ["kvrelay"]
CMD ["up"]
