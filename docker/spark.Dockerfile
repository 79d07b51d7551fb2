# Spark's image with Shardmill, for drivers and executors. From the project's folder:
#   docker build --file docker/spark.Dockerfile --tag shardmill-spark .
FROM spark:4.3.0-scala2.13-java21-python3-ubuntu

ARG NUMBA_CPU_NAME
ARG NUMBA_CPU_FEATURES
USER root
# The base has Python 3.10, so uv fetches a newer one. Spark brings its own pyspark.
RUN --mount=type=bind,target=/source \
    export UV_NO_CACHE=1 UV_PYTHON_INSTALL_DIR=/opt/python \
    && python3 -m pip install --no-cache-dir --constraint /source/constraints.txt uv \
    && uv venv --managed-python --python 3.14 /opt/shardmill \
    && /source/docker/install /opt/shardmill/bin/python pandas
COPY jobs/spark_job.py /opt/shardmill/jobs/

ENV PATH=/opt/shardmill/bin:$PATH \
    PYSPARK_PYTHON=/opt/shardmill/bin/python
USER spark
