"""Runs a job on Spark.

spark-submit jobs/spark_job.py convert INPUT... OUTPUT [OPTIONS]
spark-submit jobs/spark_job.py run pipeline.yaml
"""

from shardmill.cli import launch

if __name__ == "__main__":
    launch("spark")
