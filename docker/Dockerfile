# The image of every pod. Build it from the repository's root; docs/kubeflow.md has the commands.

# Any Debian image with Python 3.11 or later and its venv module.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
# By default torch is the CUDA build, which also runs on a CPU. PyTorch's CPU index gives a far
# smaller image.
ARG TORCH_INDEX=""
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/venv/bin:$PATH
WORKDIR /source
COPY constraints.txt ./

# Behind a TLS proxy, pass its certificate as the build secret `ca`.
RUN --mount=type=secret,id=ca,required=false \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && python3 -m venv /opt/venv \
    && pip install --upgrade pip \
    && if [ -n "$TORCH_INDEX" ]; then \
        pip install --no-deps --constraint constraints.txt --index-url "$TORCH_INDEX" torch torchvision; \
    fi \
    && pip install --constraint constraints.txt torch torchvision

COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY components components
COPY pipelines pipelines
COPY docker/plugins plugins
RUN --mount=type=secret,id=ca,required=false \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && pip install --constraint constraints.txt '.[hf]' $(find ./plugins -mindepth 1 -maxdepth 1 ! -name README.md) \
    && pip check

FROM ${BASE_IMAGE}
# rasterio's wheel needs libexpat, which slim images lack.
RUN if ! dpkg -s libexpat1 >/dev/null 2>&1; then \
        apt-get update && apt-get install -y --no-install-recommends libexpat1 && rm -rf /var/lib/apt/lists/*; \
    fi \
    && install -d -m 1777 /scratch
COPY --from=build /opt/venv /opt/venv
# A cluster may force any user id, so all that is written goes to /scratch, and USER saves
# libraries from looking that id up.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/scratch \
    USER=cryobench \
    XDG_CACHE_HOME=/scratch/cache \
    DVC_SITE_CACHE_DIR=/scratch/cache/dvc \
    DVC_NO_ANALYTICS=1 \
    WANDB_DIR=/scratch \
    PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /scratch
CMD ["cryobench", "--help"]
