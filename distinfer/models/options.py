"""The options that a job gives its model's loader, as files."""

from collections.abc import Mapping
from pathlib import Path

from distinfer.cache import Cache
from distinfer.job.model import LoaderOptions

_OPTIONS_FILE, OPERATORS_FILE = "distinfer-options.json", "distinfer-operators.py"


def option_files(options: LoaderOptions) -> dict[str, Path]:
    """As files of the model, options reach the fingerprint, the cache's keys and the workers. Defaults add none."""
    files = {OPERATORS_FILE: Path(options.operators)} if options.operators else {}
    if (text := options.model_dump_json(include={"shapes", "uint8_folds"}, exclude_defaults=True)) != "{}":
        cache = Cache()
        entry = cache.add(lambda folder: (folder / _OPTIONS_FILE).write_text(text, "utf-8"))
        files[_OPTIONS_FILE] = cache.require(entry) / _OPTIONS_FILE
    return files


def stored_options(files: Mapping[str, Path]) -> LoaderOptions:
    options = LoaderOptions.model_validate_json(files[_OPTIONS_FILE].read_bytes() if _OPTIONS_FILE in files else "{}")
    return options.model_copy(update={"operators": str(files[OPERATORS_FILE]) if OPERATORS_FILE in files else None})
