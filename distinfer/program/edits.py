"""The job's pre- and post-processing, as plain data that analysis compiles into the graph."""

from dataclasses import dataclass, field, replace
from typing import Any

# After these a small error can change the whole value, so the check compares what goes into them.
ROUNDING_STEPS = ("argmax", "top_k", "cast")
# These score the fed text, and have the input that holds its ids as their argument.
LIKELIHOOD_STEPS = ("log_likelihood", "perplexity")
MASKED_STEPS = ("mean_pool", *LIKELIHOOD_STEPS)
POOLING_STEPS = ("cls_pool", *MASKED_STEPS)  # which remove the axis of tokens
Steps = tuple[tuple[str, int | str | None], ...]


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
    steps: Steps = ()
    mask: str | None = None
    counts: str | None = None  # the tensor that says how many entries each row has
    is_packed: bool = False  # whether the rows' entries lie back to back, and not padded

    def applies(self, *names: str) -> bool:
        return any(step in names for step, _ in self.steps)

    @property
    def value(self) -> str:
        return f"fetch/{self.name}/value"

    @property
    def inputs(self) -> set[str]:
        """What its steps read besides its tensor."""
        ids = {str(argument) for step, argument in self.steps if step in LIKELIHOOD_STEPS}
        return ids | ({self.mask} if self.mask else set())

    @property
    def length(self) -> str | None:
        """The output that says how much of each row's first axis is real, if one does."""
        return f"fetch/{self.name}/length" if self.counts else None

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
        return tuple(dict.fromkeys([self.value, self.classes or self.value, self.length or self.value]))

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
        return replace(self, name=f"{self.name}/source", steps=(), mask=None)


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
