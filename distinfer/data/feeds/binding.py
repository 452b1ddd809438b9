"""Checks the job's feeds against the model's inputs and the dataset's columns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from distinfer.data.arrays import element_type, is_bytes, is_number, is_text, plain_type
from distinfer.data.dataset import Dataset
from distinfer.data.feeds.base import Feed
from distinfer.data.feeds.columns import OneColumn, SideBySide
from distinfer.data.feeds.conform import converted
from distinfer.data.feeds.image_settings import settle
from distinfer.data.feeds.python import PythonRows
from distinfer.data.feeds.routing import TEXT_ROLES, Route, Router
from distinfer.data.steps import Step
from distinfer.errors import KeyPath, Refused, listing, suggest
from distinfer.job.feed import ColumnFeed, ColumnsFeed, FeedEntry, ImageFeed, PythonFeed, TextFeed, ValueFeed
from distinfer.models.locate import LocatedModel
from distinfer.models.paddle.names import mask_name
from distinfer.program.edits import Pixels
from distinfer.program.signature import TensorSpec, fits


def require_columns(names: Sequence[str], dataset: Dataset, at: KeyPath) -> None:
    for name in names:
        if name not in dataset.columns:
            raise Refused(f"the input has no column '{name}'; {suggest(name, dataset.columns)}", at)


class BoundFeeds:
    """`masks` are the inputs that mark padding. With `pools`, a padded feed that has no mask is given one."""

    def __init__(
        self, entries: Sequence[FeedEntry], model: LocatedModel, dataset: Dataset, folder: Path, pools: bool
    ) -> None:
        self._model, self._dataset, self._folder = model, dataset, folder
        self.feeds: list[Feed] = []
        self.constants: dict[str, Any] = {}
        self.pixels: dict[str, Pixels] = {}
        self.masks: list[str] = []
        self.longest_text: int | None = None
        inputs = model.signature.inputs
        if other := [name for name, spec in inputs.items() if not spec.is_tensor]:
            raise Refused(f"the input '{other[0]}' is a sequence or a map, which no feed fills", ("model",))

        # An input with LoD comes with a mask, which the feed of that input fills.
        self._sequences = {name for name in inputs if mask_name(name) in inputs}
        own_masks = set(map(mask_name, self._sequences))
        router = Router({name: spec for name, spec in inputs.items() if name not in own_masks})
        routes = router.route(entries, dataset.columns)
        usual_masks = [name for name in inputs if name in TEXT_ROLES["mask"]]
        self._makes_masks = pools and not usual_masks
        for number, (entry, route) in enumerate(zip(entries, routes, strict=True)):
            pads = isinstance(entry, TextFeed) or (isinstance(entry, ColumnFeed) and entry.pad is not None)
            padded = route["ids" if isinstance(entry, TextFeed) else "to"].name if pads else ""
            if pads and "mask" not in route and (self._makes_masks or padded in self._sequences):
                route["mask"] = _mask_for(padded)
            if pads and "mask" in route:
                self.masks.append(route["mask"].name)
            self._bind(entry, route, ("feed", number))
        for name, spec in router.unfed.items():
            self._require_namesake(spec)
            self._bind(ColumnFeed(column=name), {"to": spec}, ("feed",))
        self.masks = list(dict.fromkeys([*self.masks, *sorted(own_masks)])) or usual_masks
        self.fixed_rows = self._fixed_rows()

    def _require_namesake(self, spec: TensorSpec) -> None:
        if spec.name.startswith("past_key_values"):
            raise Refused("this export generates in a loop outside its graph; use one without a cache", ("model",))
        if spec.name not in self._dataset.columns:
            hint = "{text: COLUMN}" if spec.name in TEXT_ROLES["ids"] else f"{{column: COLUMN, to: {spec.name}}}"
            raise Refused(
                f"nothing feeds the model's input '{spec.name}' ({spec}), and no column has that name; "
                f"add a feed such as {hint}. The columns are {listing(self._dataset.columns)}",
                ("feed",),
            )

    def _fixed_rows(self) -> int | None:
        per_row = [spec for spec in self._model.signature.inputs.values() if spec.name not in self.constants]
        if not per_row:
            raise Refused("no feed reads a column", ("feed",))
        if scalars := [spec.name for spec in per_row if spec.shape == ()]:
            raise Refused(f"'{scalars[0]}' has no axis of rows; give it {{value: V, to: {scalars[0]}}}", ("feed",))
        sizes = {spec.shape[0]: spec for spec in per_row if spec.shape and spec.shape[0]}
        if len(sizes) > 1:
            differing = " and ".join(f"'{spec.name}' ({spec})" for spec in sizes.values())
            raise Refused(
                f"{differing} disagree on the number of rows; give one that is not per row a 'value'", ("feed",)
            )
        return next(iter(sizes), None)

    def _bind(self, entry: FeedEntry, route: Route, at: KeyPath) -> None:
        sequences = [spec.name for spec in route.values() if spec.name in self._sequences]
        if sequences and not isinstance(entry, ColumnFeed | TextFeed | PythonFeed):
            raise Refused(f"'{sequences[0]}' takes sequences; feed it a list column, text or a Python step", at)
        if isinstance(entry, ValueFeed):
            self.constants[route["to"].name] = _constant(entry.value, route["to"], (*at, "value")).tolist()
        elif isinstance(entry, ColumnFeed):
            self.feeds.append(self._column(entry, route, at))
        elif isinstance(entry, ColumnsFeed):
            self.feeds.append(self._columns(entry, route["to"], at))
        elif isinstance(entry, TextFeed):
            self.feeds.append(self._text(entry, route, at))
        elif isinstance(entry, ImageFeed):
            self.feeds.append(self._image(entry, route["to"], at))
        else:
            self.feeds.append(self._python(entry, route, at))

    def _require_type(self, names: Sequence[str], suits: Callable[[pa.DataType], bool], need: str, at: KeyPath) -> None:
        require_columns(names, self._dataset, at)
        for field in self._dataset.schema(names):
            if not pa.types.is_null(element_type(field.type)[0]) and not suits(plain_type(field.type)):
                raise Refused(
                    f"the column '{field.name}' is {field.type}, but {need}{self._dataset.type_advice(field.name)}", at
                )

    def _column(self, entry: ColumnFeed, route: Route, at: KeyPath) -> Feed:
        spec = route["to"]
        suits = is_text if spec.dtype == "object" else is_number
        hint = "; to tokenise it, use 'text'" if "int" in (spec.dtype or "") else ""
        self._require_type(
            [entry.column], lambda kind: suits(element_type(kind)[0]), f"'{spec.name}' is {spec}{hint}", (*at, "column")
        )
        if entry.pad is not None:
            self._require_type(
                [entry.column], lambda kind: element_type(kind)[1] > 0, "only lists are padded", (*at, "pad")
            )
            if spec.row_shape == ():
                raise Refused(f"'{spec.name}' is {spec}, which has no axis to pad", (*at, "pad"))
        fill, pad = (_scalar(getattr(entry, key), spec, (*at, key)) for key in ("fill", "pad"))
        masks = [route["mask"]] if "mask" in route else []
        if spec.name in self._sequences:
            pad, masks = pad or 0, list(dict.fromkeys([*masks, _mask_for(spec.name)]))
        return OneColumn((entry.column,), spec, fill, pad, tuple(masks))

    def _columns(self, entry: ColumnsFeed, spec: TensorSpec, at: KeyPath) -> Feed:
        count, shape = len(entry.columns), spec.row_shape
        self._require_type(entry.columns, is_number, "'columns' takes plain numbers", (*at, "columns"))
        known = math.prod(size or 1 for size in shape or ())
        free = (shape or ()).count(None) if shape is not None else 1
        if spec.dtype == "object" or free > 1 or (count % known if free else count != known):
            raise Refused(f"these are {count} numeric columns, but '{spec.name}' is {spec}", (*at, "columns"))
        settled = (None, *(size or count // known for size in ((None,) if shape is None else shape)))
        return SideBySide(entry.columns, replace(spec, shape=settled), _scalar(entry.fill, spec, (*at, "fill")))

    def _text(self, entry: TextFeed, route: Route, at: KeyPath) -> Feed:
        from distinfer.data.feeds.text import Text

        self._require_type(
            entry.text, lambda kind: is_text(kind) or is_bytes(kind), "'text' takes strings", (*at, "text")
        )
        for spec in route.values():
            if spec.dtype == "object" or len(spec.shape or (0, 0)) != 2:
                raise Refused(f"'{spec.name}' is {spec}, but a tokenizer gives numbers in [rows, tokens]", (*at, "to"))
        feed = Text.bind(entry, route, self._model.folder, at)
        self.longest_text = max(self.longest_text or 0, feed.max_length or 0) or None
        return feed

    def _image(self, entry: ImageFeed, spec: TensorSpec, at: KeyPath) -> Feed:
        from distinfer.data.feeds.image import Images

        def holds_images(kind: pa.DataType) -> bool:
            is_pair = pa.types.is_struct(kind) and any(field.name in ("bytes", "path") for field in kind)
            return is_pair or is_text(kind) or is_bytes(kind)

        self._require_type([entry.image], holds_images, "'image' takes bytes, paths or {bytes, path}", (*at, "image"))
        settings, self.pixels[spec.name] = settle(
            entry, self._model.folder.settings("preprocessor_config.json"), spec, at
        )
        return Images((entry.image,), spec.name, settings, entry.folder)

    def _python(self, entry: PythonFeed, route: Route, at: KeyPath) -> Feed:
        columns = entry.columns or tuple(self._dataset.columns)
        require_columns(columns, self._dataset, (*at, "columns"))
        for name in entry.pad:
            if name not in route or route[name].row_shape == ():
                raise Refused(f"this step fills no input '{name}' to pad; {suggest(name, route)}", (*at, "pad"))
        pad = {name: _scalar(value, route[name], (*at, "pad", name)) for name, value in entry.pad.items()}
        pad = dict.fromkeys(sorted(self._sequences & route.keys()), 0) | pad
        masks = {name: _mask_for(name) for name in pad if self._makes_masks or name in self._sequences}
        self.masks += [mask.name for mask in masks.values()]
        return PythonRows(columns, Step.find(entry, self._folder, at), tuple(route.values()), pad, masks)


def _mask_for(name: str) -> TensorSpec:
    return TensorSpec(mask_name(name), "int64", (None, None))


def _scalar(value: Any, spec: TensorSpec, at: KeyPath) -> Any:
    return None if value is None else _constant(value, replace(spec, shape=()), at).item()


def _constant(value: Any, spec: TensorSpec, at: KeyPath) -> np.ndarray:
    """One value is repeated to the input's shape, as far as that is known."""
    misfit = Refused(f"{value!r} does not fit '{spec.name}', which is {spec}", at)
    try:
        given = np.array(value)
    except ValueError:
        raise misfit from None
    if given.dtype.kind not in ("U" if spec.dtype == "object" else "biuf"):
        raise misfit
    array, lost = converted(given, spec.dtype)
    if spec.shape is not None and not array.ndim:
        array = np.broadcast_to(array, [size or 1 for size in spec.shape])
    if lost is not None or not (spec.shape is None or fits(spec.shape, array.shape)):
        raise misfit
    return array
