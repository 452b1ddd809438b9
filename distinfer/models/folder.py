"""The files that lie beside a model: its tokenizer, labels and image settings."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distinfer.cache import file_digest
from distinfer.errors import Refused, one_line

SIDE_FILES = (
    "config.json",
    "preprocessor_config.json",
    "sentence_bert_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_NO_REAL_LIMIT = 1_000_000  # tokenizers without a limit declare 1e30


class ModelFolder:
    """Looks in each of `folders` in turn. What it consults goes into `consulted`, for the job's fingerprint."""

    def __init__(self, folders: Sequence[Path], origin: str | None = None) -> None:
        """`origin` is the digest of the checkpoint that the graph was exported from."""
        self._folders = folders
        # It takes the place of the graph's own digest, which may change when the export is made again.
        self.consulted: dict[str, str] = {"graph or weights": origin} if origin else {}

    def find(self, name: str) -> Path | None:
        path = next((folder / name for folder in self._folders if (folder / name).is_file()), None)
        self.consulted[name] = file_digest(path) if path else "absent"
        return path

    def document(self, name: str) -> Any:
        """An absent file counts as an empty object."""
        path = self.find(name)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise Refused(f"{path} is not valid JSON: {one_line(error)}", ("model",)) from None

    def settings(self, name: str) -> dict[str, Any]:
        if not isinstance(settings := self.document(name), dict):
            raise Refused(f"{self.find(name)} does not hold a JSON object", ("model",))
        return settings

    def labels(self) -> tuple[str, ...] | None:
        names = self.settings("config.json").get("id2label") or []
        if isinstance(names, dict) and names.keys() == set(map(str, range(len(names)))):
            names = [names[str(index)] for index in range(len(names))]
        if not isinstance(names, list):
            raise Refused("'id2label' in config.json does not count from 0; list the names in 'labels'", ("model",))
        return tuple(map(str, names)) or None

    def _length(self, name: str, key: str) -> int | None:
        given = self.settings(name).get(key) or 0
        try:
            return int(float(given)) if 0 < float(given) < _NO_REAL_LIMIT else None
        except (TypeError, ValueError):
            raise Refused(f"'{key}' in {name} is {given!r}, not a number", ("model",)) from None

    def position_limit(self) -> int | None:
        """The most tokens that the model has positions for."""
        limit = self._length("config.json", "max_position_embeddings") or self._length("config.json", "n_positions")
        return limit and limit - self.first_position()

    def first_position(self) -> int:
        """Some families count positions from after the padding id."""
        family = self.settings("config.json").get("model_type")
        return 2 if family in ("roberta", "xlm-roberta", "camembert", "mpnet") else 0

    def max_length(self) -> int | None:
        """Where the model's own library cuts a text."""
        own = self._length("sentence_bert_config.json", "max_seq_length")
        return own or self._length("tokenizer_config.json", "model_max_length")
