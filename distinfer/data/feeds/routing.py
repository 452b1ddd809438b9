"""Decides which of the model's inputs each feed fills."""

from collections.abc import Sequence

from distinfer.errors import KeyPath, Refused, listing, suggest
from distinfer.job.feed import ColumnFeed, FeedEntry, ImageFeed, PythonFeed, TextFeed, TextInputs
from distinfer.program.signature import TensorSpec

# The names that exporters give to a tokenizer's outputs.
TEXT_ROLES = {
    "ids": ("input_ids", "input_word_ids", "token_ids", "ids", "tokens"),
    "mask": ("attention_mask", "input_mask", "mask"),
    "token_types": ("token_type_ids", "segment_ids", "input_type_ids", "type_ids"),
    "positions": ("position_ids", "positions"),
}
Route = dict[str, TensorSpec]  # by role; the plain feeds have "to", and a Python step has its inputs' own names


class Router:
    """Explicit names are honoured first, then usual names, and last a feed takes the only input that is left."""

    def __init__(self, inputs: dict[str, TensorSpec]) -> None:
        self._inputs = inputs
        self.unfed = dict(inputs)

    def route(self, entries: Sequence[FeedEntry], columns: Sequence[str]) -> list[Route]:
        routes = [self._explicit(entry, ("feed", number)) for number, entry in enumerate(entries)]
        for entry, route in zip(entries, routes, strict=True):
            self._by_usual_name(entry, route)
        open_steps = [n for n, entry in enumerate(entries) if isinstance(entry, PythonFeed) and entry.to is None]
        waiting = [
            number
            for number, (entry, route) in enumerate(zip(entries, routes, strict=True))
            if not isinstance(entry, PythonFeed) and _main_role(entry) not in route
        ]
        while waiting:
            number = min(waiting, key=lambda n: len(self._fitting(entries[n], columns)))
            routes[number][_main_role(entries[number])] = self._only(self._fitting(entries[number], columns), number)
            waiting.remove(number)
        for number in open_steps:
            if len(open_steps) > 1 or not self.unfed:
                raise Refused("say with 'to' which of the model's inputs this step fills", ("feed", number))
            routes[number] = {name: self._claim(name, ()) for name in list(self.unfed)}
        return routes

    def _claim(self, name: str, at: KeyPath) -> TensorSpec:
        if name not in self._inputs:
            raise Refused(f"the model has no input '{name}'; {suggest(name, self._inputs)}", at)
        if name not in self.unfed:
            raise Refused(f"the input '{name}' is fed twice", at)
        return self.unfed.pop(name)

    def _explicit(self, entry: FeedEntry, at: KeyPath) -> Route:
        if isinstance(entry, TextFeed):
            names = (entry.to or TextInputs()).model_dump()
        else:
            names = {name: name for name in entry.to or ()} if isinstance(entry, PythonFeed) else {"to": entry.to}
        route = {role: self._claim(name, (*at, "to")) for role, name in names.items() if name is not None}
        if isinstance(entry, ColumnFeed) and entry.mask:
            route["mask"] = self._claim(entry.mask, (*at, "mask"))
        return route

    def _by_usual_name(self, entry: FeedEntry, route: Route) -> None:
        usual = (
            TEXT_ROLES
            if isinstance(entry, TextFeed)
            else {"to": (entry.column,)}
            if isinstance(entry, ColumnFeed)
            else {}
        )
        for role, names in usual.items():
            found = next((name for name in self.unfed if name.partition(":")[0] in names), None)
            if found and role not in route:
                route[role] = self._claim(found, ())

    def _fitting(self, entry: FeedEntry, columns: Sequence[str]) -> list[str]:
        specs = list(self.unfed.values())
        if isinstance(entry, TextFeed):
            specs = [spec for spec in specs if "int" in (spec.dtype or "") and len(spec.shape or (0, 0)) == 2]
        elif isinstance(entry, ImageFeed):
            specs = [spec for spec in specs if len(spec.shape or (0,) * 4) == 4]
        # An input that a column of its name will fill is not in question.
        return [spec.name for spec in specs if len(specs) == 1 or spec.name not in columns]

    def _only(self, names: list[str], number: int) -> TensorSpec:
        if len(names) == 1:
            return self._claim(names[0], ())
        if names:
            raise Refused(f"say with 'to' which input this fills: {listing(names)}", ("feed", number))
        inputs = ", ".join(f"'{name}' ({spec})" for name, spec in self._inputs.items())
        raise Refused(f"no free input of the model fits this feed; it has {inputs}", ("feed", number))


def _main_role(entry: FeedEntry) -> str:
    return "ids" if isinstance(entry, TextFeed) else "to"
