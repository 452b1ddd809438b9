"""HTML and SVG in which every string is text, unless these functions have made it."""

from collections.abc import Iterable, Sequence
from html import escape


class Markup(str):
    __slots__ = ()


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An attribute's `_` stands for `-`, and is dropped at its end."""
    given = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, Markup) else escape(str(child)) for child in children)
    return Markup(f"<{name}{given}>{inside}</{name}>")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    head = [tag("tr", *(tag("th", heading) for heading in headings))] if headings else []
    return tag(
        "div", tag("table", *head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows)), class_="wide"
    )
