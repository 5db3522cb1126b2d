# From the repository's root, for either architecture or both:
#   docker buildx build --platform linux/amd64,linux/arm64 -f daemonset/Dockerfile .
ARG BASE=debian:bookworm-slim

FROM $BASE AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /opt/headroom
WORKDIR /source
COPY pyproject.toml requirements.lock ./
RUN python3 -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        <pyproject.toml >wanted.txt \
    && /opt/headroom/bin/pip install --no-cache-dir --constraint requirements.lock --requirement wanted.txt
COPY README.md ./
COPY api api
COPY bpf bpf
COPY dispatcher dispatcher
RUN /opt/headroom/bin/pip install --no-cache-dir --no-deps .

FROM $BASE
# bcc comes only from the distribution, and only its own interpreter can import it.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        python3 python3-bpfcc libbpf1 bpftool iproute2 ethtool ca-certificates \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
COPY --from=build /opt/headroom /opt/headroom
ENV PATH=/opt/headroom/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENTRYPOINT ["headroom"]
