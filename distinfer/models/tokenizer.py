"""A tokenizer.json at work, under either generation of the `tokenizers` library.

Release 1 is the faster. transformers still needs release 0, so that is what comes with the 'export' extra.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import tokenizers
from numpy.typing import NDArray

from distinfer.errors import KeyPath, Refused, one_line

Encoding = Any  # the library's own; `len` counts its tokens
Field = Literal["ids", "type_ids"]
Side = Literal["left", "right"]


class Tokenizer(ABC):
    """Never pads, and cuts only when told to, whatever its file says."""

    stored_max_length: int | None
    stored_pad_id: int | None

    @abstractmethod
    def encode(self, texts: Sequence[Any], most: int | None = None, cut_from: Side = "right") -> list[Encoding]:
        """Texts or pairs."""

    @abstractmethod
    def joined(self, encodings: Sequence[Encoding], field: Field) -> NDArray[np.int64]:
        """All their values, back to back."""

    @abstractmethod
    def id_of(self, token: str) -> int | None: ...

    @abstractmethod
    def use_cores(self, cores: int) -> None: ...


def load_tokenizer(path: Path, at: KeyPath) -> Tokenizer:
    try:
        return _Compiled(path) if hasattr(tokenizers, "CompiledTokenizer") else _Classic(path)
    except Exception as error:  # release 0 raises the plain class
        raise Refused(f"{path} is not a usable tokenizer.json: {one_line(error)}", at) from None


class _Compiled(Tokenizer):
    def __init__(self, path: Path) -> None:
        definition = tokenizers.Tokenizer.from_file(path)
        self._tokenizer = definition.compile()
        self.stored_max_length = definition.truncation.max_length if definition.truncation else None
        self.stored_pad_id = definition.padding.pad_id if definition.padding else None

    def encode(self, texts: Sequence[Any], most: int | None = None, cut_from: Side = "right") -> list[Encoding]:
        truncation = tokenizers.Truncation(most, direction=cut_from) if most else None
        return self._tokenizer.encode_batch(texts, padding=None, truncation=truncation)

    def joined(self, encodings: Sequence[Encoding], field: Field) -> NDArray[np.int64]:
        return np.concatenate(list(map(np.from_dlpack, map(attrgetter(f"{field}_dlpack"), encodings))))

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def use_cores(self, cores: int) -> None:
        tokenizers.set_max_threads(cores)


class _Classic(Tokenizer):
    def __init__(self, path: Path) -> None:
        self._tokenizer = cast(Any, tokenizers).Tokenizer.from_file(str(path))  # the types are those of release 1
        self.stored_max_length = (self._tokenizer.truncation or {}).get("max_length")
        self.stored_pad_id = (self._tokenizer.padding or {}).get("pad_id")
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        # Truncation is a setting of the object here, and threads share it, so each limit gets a copy.
        self._by_limit: dict[tuple[int, Side], Any] = {}

    def encode(self, texts: Sequence[Any], most: int | None = None, cut_from: Side = "right") -> list[Encoding]:
        if most and (most, cut_from) not in self._by_limit:
            copy = self._tokenizer.from_str(self._tokenizer.to_str())
            copy.enable_truncation(most, direction=cut_from)
            self._by_limit[most, cut_from] = copy
        return list((self._by_limit[most, cut_from] if most else self._tokenizer).encode_batch_fast(texts))

    def joined(self, encodings: Sequence[Encoding], field: Field) -> NDArray[np.int64]:
        values = chain.from_iterable(map(attrgetter(field), encodings))
        return np.fromiter(values, np.int64, sum(map(len, encodings)))

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def use_cores(self, cores: int) -> None:
        os.environ.setdefault("RAYON_NUM_THREADS", str(cores))
