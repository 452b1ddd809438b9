"""The errors that users see, each with its exit status. Any other exception is a bug in distinfer."""

import difflib
from collections.abc import Iterable

KeyPath = tuple[str | int, ...]


class DistinferError(Exception):
    """Carries one short message. `at` is the key of the job that it is about, if any."""

    exit_status = 1

    def __init__(self, message: str, at: KeyPath = ()) -> None:
        super().__init__(message)
        self.at = at


class JobFailed(DistinferError):
    """The job stopped while running. Committed parts stay, and submitting again resumes it."""


class Refused(DistinferError):
    """The job was turned down before any row was written."""

    exit_status = 2


class NeedsStages(Refused):
    """The model does not fit its ranks, but would fit as `stages` stages."""

    stages = 0


class TryLater(DistinferError):
    """The job is sound, but its output is leased or its nodes did not come."""

    exit_status = 75


class RowFault(Exception):
    """Some row among those given cannot be scored; the others can."""


class Alarm(RowFault):
    """A fast form of the model cannot be trusted with some row among those given. The plain one can."""


class TooLarge(RowFault):
    """A batch did not fit in memory. It passes between ranks as a fault does, but no row is to blame."""


class Lost(Exception):
    """A worker has died or is stuck. No row is to blame, and its replica starts again."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The closing words of a message about an unknown name."""
    names = list(known)
    by_lower_case = {known_name.lower(): known_name for known_name in names}
    if nearest := difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5):
        return f"did you mean '{by_lower_case[nearest[0]]}'?"
    return f"choose from {listing(names)}" if names else "there are none"


def listing(names: Iterable[object], most: int = 8) -> str:
    quoted = [f"'{name}'" for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def byte_size(count: float) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if count >= pair[1]), ("kB", 1e3))
    return f"{count / scale:,.1f} {unit}"


def one_line(error: object, most: int = 400) -> str:
    """A library's message, cut to fit inside one of ours."""
    text = " ".join(str(error).split())
    return text if len(text) <= most else text[: most - 3] + "..."
