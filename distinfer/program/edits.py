"""The job's pre- and post-processing, as plain data that analysis compiles into the graph."""

from dataclasses import dataclass, field
from typing import Any

# After these a small error can change the whole value, so the check compares what goes into them.
ROUNDING_STEPS = ("argmax", "top_k", "cast")


@dataclass(frozen=True)
class Pixels:
    """Makes an input take uint8 [rows, height, width, channels], and computes `pixel * factor + offset`."""

    factor: tuple[float, ...]
    offset: tuple[float, ...]
    channels_first: bool


@dataclass(frozen=True)
class Tail:
    """One fetched tensor, and the steps that are applied to it."""

    name: str
    tensor: str
    steps: tuple[tuple[str, int | str | None], ...] = ()
    mask: str | None = None

    def applies(self, *names: str) -> bool:
        return any(step in names for step, _ in self.steps)

    @property
    def value(self) -> str:
        return f"fetch/{self.name}/value"

    @property
    def classes(self) -> str | None:
        """The output that holds chosen classes, if one does."""
        if self.applies("top_k"):
            return f"fetch/{self.name}/indices"
        return self.value if self.applies("argmax") else None

    @property
    def checked(self) -> str:
        return f"fetch/{self.name}/checked" if self.applies(*ROUNDING_STEPS) else self.value

    @property
    def written(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.value, self.classes or self.value]))

    @property
    def guards(self) -> dict[str, str | None]:
        """For each rounding step, with the type if it is a cast: an output of three numbers a row on what goes in.

        They are the sum of magnitudes, which shows a NaN, the least value and the greatest.
        """
        rounding = [(step, argument) for step, argument in self.steps if step in ROUNDING_STEPS]
        return {f"fetch/{self.name}/before_{step}": str(to) if step == "cast" else None for step, to in rounding}

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.written, *self.guards, self.checked]))

    @property
    def source(self) -> "Tail":
        """Its tensor, without the steps."""
        return Tail(f"{self.name}/source", self.tensor)


@dataclass(frozen=True)
class Edits:
    tails: tuple[Tail, ...]
    constants: dict[str, Any] = field(default_factory=dict)  # inputs that are not per row, as nested lists
    pixels: dict[str, Pixels] = field(default_factory=dict)
    half_inputs: tuple[str, ...] = ()  # that are fed as float16, whatever the model's own type

    @property
    def written(self) -> tuple[str, ...]:
        return tuple(name for tail in self.tails for name in tail.written)

    @property
    def downloaded(self) -> tuple[str, ...]:
        return tuple(name for tail in self.tails for name in (*tail.written, *tail.guards))
