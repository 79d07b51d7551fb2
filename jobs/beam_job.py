"""Runs a job on Beam. Options that are not Shardmill's go to the pipeline.

python jobs/beam_job.py --input=INPUT --output=OUTPUT --runner=DataflowRunner --project=...
python jobs/beam_job.py run pipeline.yaml -- --direct_running_mode=multi_processing
"""

from shardmill.cli import launch

if __name__ == "__main__":
    launch("beam")
