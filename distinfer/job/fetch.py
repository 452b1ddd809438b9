"""The entries of `fetch`."""

from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import Discriminator, Tag, model_validator

from distinfer.errors import suggest
from distinfer.job.feed import PythonStep
from distinfer.job.section import AsList, Count, Names, Positive, Section, one_of, problem

PLAIN_STEPS = (
    *("mean_pool", "cls_pool", "mean_chunks", "normalize", "softmax", "sigmoid", "argmax", "label"),
    *("log_likelihood", "perplexity"),
)
_CASTS = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")
_FRACTIONS = ("normalize", "softmax", "sigmoid")
# Steps that give something other than scores, and the steps that may come after each.
_MAY_FOLLOW = {"argmax": ("cast",), "top_k": ("label", "cast"), "label": (), "cast": ()}


class Step(Section):
    """One step of `apply`, written as its name, `{top_k: N}` or `{cast: type}`."""

    name: str
    top_k: Count | None = None
    cast: Annotated[str, one_of(*_CASTS)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        mapping = isinstance(given, dict) and len(given) == 1
        name = str(next(iter(given)) if mapping else given)
        if name in PLAIN_STEPS and not mapping:
            return {"name": name}
        if name in ("top_k", "cast") and mapping and given[name] is not None:
            return {"name": name, **given}
        if name in ("top_k", "cast"):
            raise problem(f"'{name}' needs a value, as in {{top_k: 5}} or {{cast: float16}}")
        if name in PLAIN_STEPS:
            raise problem(f"'{name}' takes no value")
        raise problem(f"unknown step '{name}'; {suggest(name, [*PLAIN_STEPS, 'top_k', 'cast'])}")


class TensorFetch(Section):
    shorthand = "tensor"

    tensor: str | None = None
    apply: Annotated[tuple[Step, ...], AsList] = ()
    mask: str | None = None
    labels: Names | None = None
    split_by: str | None = None
    length: str | None = None
    tolerance: Positive | None = None

    @model_validator(mode="after")
    def _steps_in_order(self) -> Self:
        for first, second in pairwise(step.name for step in self.apply):
            if second not in _MAY_FOLLOW.get(first, (second,)):
                raise problem(f"'{second}' cannot come after '{first}'", "apply")
        for scaling, last in pairwise(self.apply):
            if scaling.name in _FRACTIONS and last.cast and "float" not in last.cast:
                cause = f"'{scaling.name}' gives values of 1 at most, which {last.cast} would lose"
                raise problem(f"{cause}; cast to float16, or scale them in a Python step", "apply")
        for key, users in (("mask", ("mean_pool", "log_likelihood", "perplexity")), ("labels", ("label",))):
            if getattr(self, key) is not None and not self.applies(*users):
                raise problem(f"'{key}' is for the step '{users[0]}', which 'apply' does not have", key)
        if [step.name for step in self.apply].count("mean_chunks") > 1:
            raise problem("'mean_chunks' stands twice", "apply")
        if self.split_by and self.length:
            raise problem("'split_by' is for rows that lie back to back, 'length' for padded ones; give one", "length")
        return self

    def applies(self, *names: str) -> bool:
        return any(step.name in names for step in self.apply)


class PythonFetch(PythonStep):
    tensors: Names | None = None
    columns: Names = ()
    tolerance: Positive | None = None


def _kind(entry: Any) -> str:
    is_python = isinstance(entry, PythonFetch) or (isinstance(entry, dict) and "python" in entry)
    return "<python>" if is_python else "<tensor>"


FetchEntry = Annotated[
    Annotated[TensorFetch, Tag("<tensor>")] | Annotated[PythonFetch, Tag("<python>")], Discriminator(_kind)
]
