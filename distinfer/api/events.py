"""How a running job tells of its progress."""


class Observer:
    """Does nothing. Override what you want to hear of; calls may come from any thread."""

    def status(self, text: str) -> None:
        """What the job does before it scores."""

    def note(self, text: str) -> None:
        """Something that the user may not expect. The summary repeats it."""

    def progress(self, done: int, total: int) -> None:
        """Rows of the whole input, those of earlier runs included."""
