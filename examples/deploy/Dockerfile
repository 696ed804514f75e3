# From the root of a clone: docker build -f examples/deploy/Dockerfile -t fedkin:0.2.0 .
FROM python:3.11-slim
# fedkin compiles its kernels on first use. KubeRay's health probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY platform platform
COPY actors actors
COPY pipelines pipelines
RUN pip install --no-cache-dir -c constraints.txt . && useradd --create-home --uid 1000 fedkin
ENV RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true
USER 1000
WORKDIR /home/fedkin
CMD ["fedkin", "run"]
