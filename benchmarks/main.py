"""Prints each benchmark as a Markdown table. Every ratio comes from one run, and stands beside its target."""

import argparse
import multiprocessing
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from measuring import Settings

PARTS = {
    "codec": "codec_speed.run",
    "commands": "command_speed.run",
    "bad-rows": "command_speed.bad_rows",
    "local": "job_speed.local",
    "spark": "job_speed.spark",
    "beam": "job_speed.beam",
    "dataframes": "adapter_speed.spark",
    "transforms": "adapter_speed.beam",
    "gzip": "job_speed.gzip",
    "images": "image_speed.run",
    "steps": "training_speed.steps",
    "learning": "training_speed.learning",
    "tokens": "training_speed.tokens",
    "diff": "diff_speed.run",
    "load": "training_speed.load",
    "loaders": "loader_speed.run",
    "loader-start": "loader_speed.start",
    "mixing": "loader_speed.mixing",
    "startup": "scaling.startup",
    "growth": "scaling.growth",
    "shapes": "scaling.shapes",
    "requests": "store_requests.run",
    "simulation": "simulation.run",
}
_QUICK = ("codec", "commands", "startup")


def _run(part: str, settings: Settings) -> None:
    module, function = PARTS[part].split(".")
    settings.clear()
    getattr(import_module(module), function)(settings)
    settings.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[[], *PARTS], help="default: all but loaders")
    parser.add_argument("--quick", action="store_true", help="the codec and whole commands, at half the scale")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each part's own")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[], metavar="WORKLOAD")
    parser.add_argument("--folder", type=Path, help="keeps the inputs between runs; default: a temporary one")
    options = parser.parse_args()
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, TF_CPP_MIN_LOG_LEVEL="3")
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # the years that some mirrors ask for overflow httpcore2's clock
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        for part in options.parts or (_QUICK if options.quick else [each for each in PARTS if each != "loaders"]):
            # Each in a fresh process, so that none inherits another's threads, memory or core.
            settings = Settings(options.scale / (1 + options.quick), options.seed, folder, options.only)
            process = multiprocessing.get_context("spawn").Process(target=_run, args=(part, settings))
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(f"{part} failed")


if __name__ == "__main__":
    main()
