# Two images from one base, so their Python, Ray and raykernels agree. From the repository's root:
#
#   docker build -f deploy/Dockerfile --target worker -t REGISTRY/raykernels-worker:1 .
#   docker build -f deploy/Dockerfile --target lab    -t REGISTRY/raykernels-lab:1 .
ARG PYTHON=3.12
FROM python:${PYTHON}-slim-trixie AS base
ARG RAY=2.61.0

# bubblewrap and passt are the sandbox; KubeRay's probes use wget, and Ray's launcher ssh and rsync.
RUN apt-get update \
 && apt-get install -y --no-install-recommends bubblewrap passt git openssh-client procps rsync wget \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --create-home --uid 1000 --gid 100 --shell /bin/bash ray
ENV PIP_NO_CACHE_DIR=1 RAY_USAGE_STATS_ENABLED=0
COPY setup.py pyproject.toml README.md LICENSE /src/
COPY raykernels /src/raykernels
COPY labextension/raykernels.json /src/labextension/
COPY labextension/prebuilt /src/labextension/prebuilt
RUN pip install "ray[default,client]==${RAY}" "/src[kuberay]"

# For the head and every group. Add what your kernels import: --build-arg PACKAGES="pandas torch".
FROM base AS worker
ARG PACKAGES=""
RUN pip install ipywidgets ${PACKAGES}
# NVIDIA's container runtime brings its driver only to an image that asks. GKE mounts it at /usr/local/nvidia.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=${PATH}:/usr/local/nvidia/bin
USER 1000
WORKDIR /home/ray

# For JupyterHub's user pods, and for the gateway.
FROM base AS lab
RUN pip install ipywidgets "/src[lab,gateway]"
USER 1000
WORKDIR /home/ray
CMD ["jupyter", "lab", "--ip=0.0.0.0"]
