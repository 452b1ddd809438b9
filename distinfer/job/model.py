"""The `model` section."""

from typing import Annotated

from pydantic import Field

from distinfer.job.section import Count, Location, NoFlag, Section


class LoaderOptions(Section):
    """How a Paddle model is read."""

    params: Location | None = None
    shapes: dict[str, tuple[Annotated[int, Field(ge=-1), NoFlag], ...]] = Field(default_factory=dict)
    uint8_folds: Count | None = None
    operators: Location | None = None


class Model(LoaderOptions):
    shorthand = "path"

    path: Location
    file: str | None = None
