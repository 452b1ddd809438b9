"""Downloads from the Hugging Face Hub, through its own client and cache."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from distinfer.cache import files_in
from distinfer.errors import KeyPath, Refused, one_line


class Repository:
    """`hf://owner/name[@revision]`. The first download settles `revision` on a commit."""

    def __init__(self, address: str, revision: str | None, at: KeyPath) -> None:
        match = re.fullmatch(r"hf://([\w.-]+(?:/[\w.-]+)?)/?(?:@(.+))?", address)
        if not match:
            raise Refused(f"'{address}' is not of the form hf://owner/name[@revision]", at)
        self._name, self._at = match[1], at
        self.revision: str | None = revision or match[2]
        self._folder: Path | None = None

    def download(self, names: Sequence[str]) -> Path:
        """Fetches those of `names` that exist, and returns the folder that holds them."""
        with self._explained():
            folder = Path(
                huggingface_hub.snapshot_download(self._name, revision=self.revision, allow_patterns=[*names])
            )
        self.revision, self._folder = folder.name, folder
        return folder

    def file_names(self) -> list[str]:
        """Where the Hub does not answer, those that earlier runs have downloaded."""
        try:
            with self._explained():
                return huggingface_hub.list_repo_files(self._name, revision=self.revision)
        except Refused:
            if not self._folder or not (names := list(files_in(self._folder))):
                raise
            return names

    @contextmanager
    def _explained(self) -> Iterator[None]:
        was_quiet = are_progress_bars_disabled()
        disable_progress_bars()
        try:
            yield
        except errors.RevisionNotFoundError:
            raise Refused(f"'{self._name}' has no revision '{self.revision}' on the Hub", self._at) from None
        except errors.RepositoryNotFoundError:
            raise Refused(
                f"'{self._name}' is not on the Hub, or is private or gated; check the name, or set HF_TOKEN", self._at
            ) from None
        except Exception as error:  # the client's transport errors share no base class with its own
            raise Refused(f"cannot download '{self._name}' from the Hub: {one_line(error)}", self._at) from None
        finally:
            if not was_quiet:
                enable_progress_bars()
