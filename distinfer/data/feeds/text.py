"""Feeds text, or pairs of texts, through a tokenizer."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from distinfer.cache import FileSet
from distinfer.data.arrays import texts_of
from distinfer.data.feeds.base import Encoder, Feed, Workshop
from distinfer.data.reader import Window
from distinfer.errors import KeyPath, Refused, RowFault, one_line
from distinfer.job.feed import TextFeed
from distinfer.models.folder import ModelFolder
from distinfer.models.locate import locate_tokenizer
from distinfer.program.signature import TensorSpec
from distinfer.runtime.rows import Array, Padding, Ragged, RowSet
from distinfer.runtime.scoring import isolate

_FILE = "tokenizer.json"


@dataclass(frozen=True)
class Text(Feed):
    to: dict[str, TensorSpec]  # by role: ids, mask, token_types, positions
    tokenizer: FileSet
    prefix: str
    max_length: int | None
    truncate: bool
    from_left: bool
    pad_id: int
    first_position: int

    @classmethod
    def bind(cls, entry: TextFeed, to: dict[str, TensorSpec], model: ModelFolder, at: KeyPath) -> "Text":
        path, folder = (
            locate_tokenizer(entry.tokenizer, (*at, "tokenizer")) if entry.tokenizer else (model.find(_FILE), model)
        )
        if path is None:
            where = entry.tokenizer or "the model's folder"
            raise Refused(
                f"{where} has no {_FILE}; name one with 'tokenizer'", (*at, "tokenizer" if entry.tokenizer else "text")
            )
        definition, tokenizer = _load(path, at)
        settings = folder.settings("tokenizer_config.json")

        fixed = (to["ids"].row_shape or [None])[0]
        limit = min(filter(None, (fixed, model.position_limit())), default=None)
        if entry.max_length and limit and entry.max_length > limit:
            raise Refused(f"the model takes at most {limit} tokens", (*at, "max_length"))
        special = len(tokenizer.encode([""] * 2 if len(entry.text) == 2 else "", padding=None, truncation=None))
        if entry.max_length and entry.max_length <= special:
            raise Refused(f"this leaves no room for text beside {special} special tokens", (*at, "max_length"))
        usual = min(filter(None, (folder.max_length(), limit)), default=None)
        stored = definition.truncation.max_length if definition.truncation else None

        pad_token = settings.get("pad_token")
        pad_id = tokenizer.token_to_id(pad_token) if isinstance(pad_token, str) else None
        if folder is not model:
            model.consulted |= {
                f"{name} for feed {at[-1]}": found for name, found in folder.consulted.items() if name != _FILE
            }
        return cls(
            columns=entry.text,
            to=to,
            tokenizer=FileSet.of({_FILE: path}),
            prefix=entry.prefix,
            max_length=entry.max_length or usual or stored,
            truncate=entry.overflow == "truncate",
            from_left=settings.get("truncation_side") == "left",
            pad_id=pad_id if pad_id is not None else definition.padding.pad_id if definition.padding else 0,
            first_position=model.first_position(),
        )

    @property
    def files(self) -> tuple[FileSet, ...]:
        return (self.tokenizer,)

    def open(self, workshop: Workshop) -> Encoder:
        tokenizers.set_max_threads(workshop.cores)
        return partial(self._encode, _load(self.tokenizer.require(workshop.cache)[_FILE], ())[1])

    def _encode(self, tokenizer: tokenizers.CompiledTokenizer, window: Window, rows: RowSet) -> None:
        columns = [self._texts(window, name, rows) for name in self.columns]
        columns[0] = [self.prefix + text for text in columns[0]] if self.prefix else columns[0]
        texts: list[Any] = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

        encodings: list[Any] = [tokenizer.encode("", padding=None, truncation=None)] * rows.count

        def tokenise(index: Array, truncation: tokenizers.Truncation | None) -> None:
            numbers = index.tolist()
            try:
                results = tokenizer.encode_batch([texts[row] for row in numbers], padding=None, truncation=truncation)
            except Exception as error:  # such as a word that a vocabulary without an unknown token lacks
                raise RowFault(f"the tokenizer failed: {one_line(error)}") from None
            for row, encoding in zip(numbers, results, strict=True):
                encodings[row] = encoding

        rows.errors |= isolate(partial(tokenise, truncation=None), rows.good()).errors
        lengths = np.fromiter(map(len, encodings), np.int64, rows.count)
        if self.max_length and len(too_long := np.flatnonzero(lengths > self.max_length)):
            if self.truncate:
                rows.truncated += len(too_long)
            else:
                for row in too_long.tolist():
                    rows.fail([row], f"the text has {lengths[row]} tokens, and max_length is {self.max_length}")
            tokenise(too_long, tokenizers.Truncation(self.max_length, direction="left" if self.from_left else "right"))
            lengths[too_long] = [len(encodings[row]) for row in too_long]
        self._add_tensors(encodings, lengths, rows)

    def _texts(self, window: Window, column: str, rows: RowSet) -> list[str]:
        texts = texts_of(window.column(column))
        for row in [row for row, text in enumerate(texts) if not isinstance(text, str)]:
            rows.fail([row], f"the column '{column}' is {'null' if texts[row] is None else 'not valid UTF-8'}")
            texts[row] = ""
        return texts

    def _add_tensors(self, encodings: list[Any], lengths: Array, rows: RowSet) -> None:
        total = int(lengths.sum())
        for role, spec in self.to.items():
            if role == "ids":
                values = np.concatenate([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings])
            elif role == "positions":
                values = np.arange(total) - np.repeat(np.cumsum(lengths) - lengths - self.first_position, lengths)
            elif role == "mask":
                values = np.ones(total, np.int64)
            else:
                values = np.concatenate([np.from_dlpack(encoding.type_ids_dlpack) for encoding in encodings])
            rows.tensors[spec.name] = Ragged(values.astype(spec.dtype, copy=False), lengths[:, np.newaxis])
            rows.padding[spec.name] = Padding(
                self.pad_id if role == "ids" else 0, (self.to["ids"].row_shape or [None])[0], self.to["ids"].name
            )


def _load(path: Path, at: KeyPath) -> tuple[tokenizers.Tokenizer, tokenizers.CompiledTokenizer]:
    try:
        definition = tokenizers.Tokenizer.from_file(path)
        return definition, definition.compile()
    except ValueError as error:
        raise Refused(f"{path} is not a usable tokenizer.json: {one_line(error)}", at) from None
