"""Feeds text, or pairs of texts, through a tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from distinfer.cache import FileSet
from distinfer.data.arrays import texts_of
from distinfer.data.feeds.base import Encoder, Feed, Workshop
from distinfer.data.reader import Window
from distinfer.errors import KeyPath, Refused, RowFault, one_line
from distinfer.job.feed import TextFeed
from distinfer.models.folder import ModelFolder
from distinfer.models.search import find_tokenizer
from distinfer.models.tokenizer import Encoding, Field, Tokenizer, load_tokenizer
from distinfer.program.signature import TensorSpec
from distinfer.runtime.rows import Array, Index, Padding, Ragged, RowSet
from distinfer.runtime.scoring import ChunkedRows, isolate

_FILE = "tokenizer.json"


@dataclass(frozen=True)
class Chunker:
    """Cuts a text's tokens into overlapping runs, each between the same first and last ones."""

    most: int  # tokens in a chunk
    overlap: int
    closing: int  # how many special tokens end a text

    @classmethod
    def bind(cls, entry: TextFeed, most: int | None, tokenizer: Tokenizer, at: KeyPath) -> "Chunker":
        assert entry.chunks
        if not most:
            raise Refused("the model's files give no length for a chunk; set 'max_length'", (*at, "overflow"))
        start = entry.prefix.rstrip()
        probes = [(start, ""), (start, "a")] if len(entry.text) == 2 else [start, f"{start} a"]
        empty, filled = (encoding.ids[::-1] for encoding in tokenizer.encode(probes))
        if entry.chunks.overlap >= most - len(empty):
            room = max(0, most - len(empty))
            raise Refused(f"a chunk has room for {room} tokens of text; 'overlap' must be less", (*at, "overflow"))
        special = _special_tokens(entry, tokenizer)
        closing = next((n for n in range(special) if empty[n] != filled[n]), special)
        return cls(most, entry.chunks.overlap, closing)

    def cut(self, lengths: Index, heads: Index, rows: ChunkedRows) -> tuple[Index, Index]:
        """Adds the chunks to `rows`. Returns where their tokens lie among those of all texts, and their lengths."""
        room, bodies = self.most - self.closing - heads, lengths - self.closing - heads
        if (crowded := room <= self.overlap).any():
            rows.fail(np.flatnonzero(crowded), "the first text leaves no room in a chunk for the second")
            heads = np.where(crowded, 0, heads)
            room = self.most - self.closing - heads
        stride = room - self.overlap
        counts = np.maximum(1, -((self.overlap - bodies) // stride))
        counts[list(rows.errors)] = 1
        skipped = np.concatenate([np.zeros(rows.count, np.int64), _counting(counts - 1) + 1])
        rows.add_chunks(counts)
        own = rows.owners
        skipped *= stride[own]
        starts, ends = (np.cumsum(lengths) - lengths)[own], np.cumsum(lengths)[own]
        # A chunk is three runs of its text's tokens.
        firsts = np.stack([starts, starts + heads[own] + skipped, ends - self.closing], axis=1)
        sizes = np.stack([heads[own], np.minimum(room[own], bodies[own] - skipped), 0 * own + self.closing], axis=1)
        return np.repeat(firsts.ravel(), sizes.ravel()) + _counting(sizes.ravel()), sizes.sum(axis=1)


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
    chunker: Chunker | None = None

    @classmethod
    def bind(cls, entry: TextFeed, to: dict[str, TensorSpec], model: ModelFolder, at: KeyPath) -> "Text":
        path, folder = (
            find_tokenizer(entry.tokenizer, (*at, "tokenizer")) if entry.tokenizer else (model.find(_FILE), model)
        )
        if path is None:
            where = entry.tokenizer or "the model's folder"
            raise Refused(
                f"{where} has no {_FILE}; name one with 'tokenizer'", (*at, "tokenizer" if entry.tokenizer else "text")
            )
        tokenizer = load_tokenizer(path, at)
        settings = folder.settings("tokenizer_config.json")

        fixed = (to["ids"].row_shape or [None])[0]
        limit = min(filter(None, (fixed, model.position_limit())), default=None)
        if entry.max_length and limit and entry.max_length > limit:
            raise Refused(f"the model takes at most {limit} tokens", (*at, "max_length"))
        special = _special_tokens(entry, tokenizer)
        if entry.max_length and entry.max_length <= special:
            raise Refused(f"this leaves no room for text beside {special} special tokens", (*at, "max_length"))
        usual = min(filter(None, (folder.max_length(), limit)), default=None)
        max_length = entry.max_length or usual or tokenizer.stored_max_length

        pad_token = settings.get("pad_token")
        pad_id = tokenizer.id_of(pad_token) if isinstance(pad_token, str) else None
        if folder is not model:
            model.consulted |= {
                f"{name} for feed {at[-1]}": found for name, found in folder.consulted.items() if name != _FILE
            }
        return cls(
            columns=entry.text,
            to=to,
            tokenizer=FileSet.of({_FILE: path}),
            prefix=entry.prefix,
            max_length=max_length,
            truncate=entry.overflow == "truncate",
            from_left=settings.get("truncation_side") == "left",
            pad_id=pad_id if pad_id is not None else tokenizer.stored_pad_id or 0,
            first_position=model.first_position(),
            chunker=Chunker.bind(entry, max_length, tokenizer, at) if entry.chunks else None,
        )

    @property
    def files(self) -> tuple[FileSet, ...]:
        return (self.tokenizer,)

    def open(self, workshop: Workshop) -> Encoder:
        tokenizer = load_tokenizer(self.tokenizer.require(workshop.cache)[_FILE], ())
        tokenizer.use_cores(workshop.cores)
        return partial(self._encode, tokenizer)

    def _encode(self, tokenizer: Tokenizer, window: Window, rows: RowSet) -> None:
        columns = [self._texts(window, name, rows) for name in self.columns]
        columns[0] = [self.prefix + text for text in columns[0]] if self.prefix else columns[0]
        texts: list[Any] = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))

        encodings = tokenizer.encode([""]) * rows.count

        def tokenise(index: Index, most: int | None = None) -> None:
            numbers = index.tolist()
            try:
                results = tokenizer.encode([texts[row] for row in numbers], most, "left" if self.from_left else "right")
            except Exception as error:  # such as a word that a vocabulary without an unknown token lacks
                raise RowFault(f"the tokenizer failed: {one_line(error)}") from None
            for row, encoding in zip(numbers, results, strict=True):
                encodings[row] = encoding

        rows.errors |= isolate(tokenise, rows.good()).errors
        lengths = _lengths(encodings)
        too_long, places = np.flatnonzero(lengths > (self.max_length or np.inf)), None
        if self.chunker:
            assert isinstance(rows, ChunkedRows)
            # Each chunk starts with all that stands before the text that is cut: the prefix, or the first of a pair.
            starts = [(texts[row][0], "") for row in too_long] if len(columns) == 2 else [self.prefix.rstrip()]
            heads = np.zeros(rows.count, np.int64)
            heads[too_long] = _lengths(tokenizer.encode(starts)) - self.chunker.closing
            places, lengths = self.chunker.cut(lengths, heads, rows)
        elif len(too_long):
            if self.truncate:
                rows.truncated += len(too_long)
            else:
                for row in too_long.tolist():
                    rows.fail([row], f"the text has {lengths[row]} tokens, and max_length is {self.max_length}")
            tokenise(too_long, self.max_length)
            lengths[too_long] = [len(encodings[row]) for row in too_long]
        self._add_tensors(partial(tokenizer.joined, encodings), places, lengths, rows)

    def _texts(self, window: Window, column: str, rows: RowSet) -> list[str]:
        texts = texts_of(window.column(column))
        for row in [row for row, text in enumerate(texts) if not isinstance(text, str)]:
            rows.fail([row], f"the column '{column}' is {'null' if texts[row] is None else 'not valid UTF-8'}")
            texts[row] = ""
        return texts

    def _add_tensors(
        self, joined: Callable[[Field], Array], places: Index | None, lengths: Index, rows: RowSet
    ) -> None:
        """`places` chooses among the tokens of all texts."""
        for role, spec in self.to.items():
            if role == "positions":
                values = _counting(lengths) + self.first_position
            elif role == "mask":
                values = np.ones(lengths.sum(), np.int64)
            else:
                values = joined("ids" if role == "ids" else "type_ids")
                values = values if places is None else values[places]
            rows.tensors[spec.name] = Ragged(values.astype(spec.dtype, copy=False), lengths[:, np.newaxis])
            rows.padding[spec.name] = Padding(
                self.pad_id if role == "ids" else 0, (self.to["ids"].row_shape or [None])[0], self.to["ids"].name
            )


def _special_tokens(entry: TextFeed, tokenizer: Tokenizer) -> int:
    return len(tokenizer.encode([("", "") if len(entry.text) == 2 else ""])[0])


def _lengths(encodings: list[Encoding]) -> Index:
    return np.fromiter(map(len, encodings), np.int64, len(encodings))


def _counting(lengths: Index) -> Index:
    """From 0 up to each length, back to back."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
