# Images that run bundles. None can export or train, and none holds an engine: see docs/serving.md.

FROM python:3.12.11-bookworm AS wheel
COPY pyproject.toml setup.py README.md LICENSE /src/
COPY blockdraft /src/blockdraft
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels /src

FROM python:3.12.11-slim-bookworm AS cpu
COPY constraints.txt /src/
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir --constraint /src/constraints.txt "$(echo /wheels/*.whl)[cpu,serve,speech]" \
    && python -c "import blockdraft.engines.native._kernels" \
    && useradd --create-home --uid 10001 blockdraft
USER 10001
WORKDIR /home/blockdraft
ENTRYPOINT ["blockdraft"]

FROM nvidia/cuda:12.9.1-runtime-ubuntu24.04 AS gpu-cu12
RUN apt-get update \
    && apt-get install --yes --no-install-recommends "python3-venv=3.12.*" \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
COPY constraints.txt /src/
COPY --from=wheel /wheels /wheels
RUN sed -i "/^cuda-bindings/d" /src/constraints.txt \
    && pip install --no-cache-dir --constraint /src/constraints.txt \
        "$(echo /wheels/*.whl)[serve,speech,tensorrt-cu12]" cuda-bindings==12.9.11 tensorrt-cu12==11.4.0.106 \
    && useradd --create-home --uid 10001 blockdraft
USER 10001
WORKDIR /home/blockdraft
ENTRYPOINT ["blockdraft"]

FROM nvidia/cuda:13.0.2-runtime-ubuntu24.04 AS gpu
RUN apt-get update \
    && apt-get install --yes --no-install-recommends "python3-venv=3.12.*" \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
COPY constraints.txt /src/
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir --constraint /src/constraints.txt \
        "$(echo /wheels/*.whl)[serve,speech,tensorrt]" tensorrt==11.4.0.106 \
    && useradd --create-home --uid 10001 blockdraft
USER 10001
WORKDIR /home/blockdraft
ENTRYPOINT ["blockdraft"]
