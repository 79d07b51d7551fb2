# A Dataflow worker that is also a Flex Template launcher. From the project's folder:
#   docker build --file docker/dataflow.Dockerfile --tag shardmill-dataflow .
# Only the launcher's program is taken from this image, and not its Python.
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base:20261026-rc00 AS launcher

# Its entry point starts a worker, and its user is root. Dataflow names the launcher's entry point itself.
FROM apache/beam_python3.14_sdk:2.79.0

ARG NUMBA_CPU_NAME
ARG NUMBA_CPU_FEATURES
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/
RUN --mount=type=bind,target=/source \
    export UV_NO_CACHE=1 \
    && python -m pip install --no-cache-dir --constraint /source/constraints.txt uv \
    && /source/docker/install "$(command -v python)" 'apache-beam[gcp]'
COPY jobs/beam_job.py /opt/shardmill/jobs/

ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/opt/shardmill/jobs/beam_job.py
