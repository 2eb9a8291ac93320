# One image runs every service. docs/deployment.md describes the build arguments.
ARG PYTHON_IMAGE=python:3.12-slim

# This stage splits the checkout into the parts that change at different rates. Each is copied from here by its content,
# so that torch is downloaded again only when its version moves, and the other packages only when their lists do.
FROM ${PYTHON_IMAGE} AS checkout
COPY . /checkout
# In a checkout, kvrelay/services and kvrelay/shared are links, which Windows does not keep.
RUN cd /checkout && mv services shared kvrelay/ && mkdir /lists && mv constraints.txt /lists \
    && grep '^torch==' /lists/constraints.txt > /lists/torch.txt \
    && python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['tracing'], sep='\n')" > /lists/requirements.txt

# CPU and GPU images share this stage, because a builder without BuildKit builds every stage, needed or not.
FROM ${PYTHON_IMAGE}
ENV PATH=/opt/kvrelay/bin:$PATH PIP_NO_CACHE_DIR=1
# A new volume takes its owner from the folder that it is mounted on. These stay empty: Docker fails at random when
# several containers fill one volume from their image.
RUN python -m venv /opt/kvrelay \
    && groupadd --gid 10001 kvrelay && useradd --uid 10001 --gid 10001 --home-dir /var/lib/kvrelay kvrelay \
    && mkdir -p /var/lib/kvrelay/models /var/lib/kvrelay/pages /var/lib/kvrelay/keys /var/lib/kvrelay/arena \
    && chown -R 10001:10001 /var/lib/kvrelay
WORKDIR /var/lib/kvrelay

# On a GPU, Triton needs a C compiler at run time.
ARG DEVICE=cpu
RUN case "$DEVICE" in \
        cpu) ;; \
        gpu) apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/* ;; \
        *) echo "DEVICE must be cpu or gpu, not $DEVICE." >&2; exit 1 ;; \
    esac

# A build cannot see the card. torch's default build needs driver 580; with an older one, the build depends on the card,
# and `python3 tools/install_torch.py --print` gives the TORCH_INDEX. `default` takes torch from pip's own index.
ARG PIP_INDEX_URL
ARG TORCH_INDEX
COPY --from=checkout /lists/torch.txt /lists/
RUN if [ "$DEVICE" = cpu ]; then : "${TORCH_INDEX:=https://download.pytorch.org/whl/cpu}"; fi \
    && if [ "${TORCH_INDEX:-default}" != default ]; then \
        pip install --no-deps --index-url "$TORCH_INDEX" -r /lists/torch.txt; \
    fi \
    && pip install -r /lists/torch.txt

COPY --from=checkout /lists /lists
RUN pip install -c /lists/constraints.txt -r /lists/requirements.txt

# The last two are as in NVIDIA's images. Some clusters mount the driver in /usr/local/nvidia.
ENV HF_HOME=/var/lib/kvrelay/models KVRELAY_HOST=0.0.0.0 KVRELAY_BACKEND=file:///var/lib/kvrelay/pages \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
EXPOSE 50051 8000
ENTRYPOINT ["kvrelay"]
CMD ["up"]

# torch has brought setuptools, so a change to the source needs no network.
COPY --from=checkout /checkout /src
RUN pip install --no-deps --no-build-isolation /src && rm -r /src
USER 10001:10001
