"""A job: its plan, its stages, and the engines that schedule them."""

# Each module has `run(program, progress)`, and is imported only when it is chosen.
ENGINES = {"local": "shardmill.job.local", "spark": "shardmill.spark.engine", "beam": "shardmill.beam.engine"}


class Progress:
    """How a job tells whoever waits for it how far it has come. This one says nothing."""

    def begin(self, stage: str, total: int | None) -> None:
        """`total` is None where the engine cannot report from inside a stage."""

    def advance(self, amount: int) -> None:
        """Report finished work. Workers call this from their own threads."""
