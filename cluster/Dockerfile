# An image for the head and the workers. Not tested: it has not been built.
#   docker build -f cluster/Dockerfile -t distinfer:0.1.0 .
# CUDA's libraries come as wheels, so a node needs only NVIDIA's driver and container toolkit.
FROM python:3.12-slim

# KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

# Use EXTRAS=cluster for an image without GPU libraries.
ARG EXTRAS=cluster,gpu
COPY pyproject.toml README.md /src/
COPY distinfer /src/distinfer
RUN pip install --no-cache-dir "/src[${EXTRAS}]" && rm -rf /src

RUN useradd --create-home --uid 1000 distinfer
USER distinfer
WORKDIR /home/distinfer
# With this file in its home, Ray's head does not probe cloud metadata addresses.
RUN echo "provider: {type: local}" > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
