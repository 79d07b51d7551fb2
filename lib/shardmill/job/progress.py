"""How a job tells whoever waits for it how far it has come."""


class Progress:
    """This one says nothing."""

    def begin(self, stage: str, total: int | None) -> None:
        """`total` is None where the engine cannot report from inside a stage."""

    def advance(self, amount: int) -> None:
        """Workers call this, from their own threads."""
