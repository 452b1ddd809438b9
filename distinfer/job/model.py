"""The `model` section."""

from distinfer.job.section import Location, Section


class Model(Section):
    shorthand = "path"

    path: Location
    file: str | None = None
