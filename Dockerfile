FROM python:3.12-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt PYTHONUNBUFFERED=1
# The cache folder is made here so that a volume mounted on it belongs to this user.
RUN useradd --create-home --uid 1000 tokenwire \
    && install -d -o tokenwire -g tokenwire /home/tokenwire/.cache
COPY constraints.txt /src/
WORKDIR /home/tokenwire

FROM base AS gateway
COPY . /src
RUN pip install "/src[gateway,flower,otel]"
USER tokenwire
EXPOSE 8000
CMD ["tokenwire", "gateway", "--host", "0.0.0.0"]

FROM base AS upstream
COPY . /src
RUN pip install "/src[upstream,otel]"
USER tokenwire
CMD ["tokenwire", "worker"]

FROM base AS worker
# Triton builds a launcher for the CUDA attention kernel at start-up.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# A layer of its own, since it is gigabytes. TORCH_INDEX picks a build for a CPU or an older driver.
ARG TORCH_INDEX=
# torch itself comes from that index alone, or pip would fall back on the default build in silence.
RUN pip download --no-deps --dest /tmp/torch ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch \
    && pip install ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} /tmp/torch/*.whl \
    && rm -r /tmp/torch
# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
COPY . /src
RUN pip install "/src[worker,otel]"
USER tokenwire
CMD ["tokenwire", "worker"]
