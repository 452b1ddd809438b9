"""What decides a job's results. A job whose fingerprint differs may not add to an output."""

from collections.abc import Iterable

from distinfer.cache import digest
from distinfer.data.binding import Binding
from distinfer.data.steps import Step
from distinfer.errors import Refused
from distinfer.job.schema import Job
from distinfer.job.storage import ReaderOptions
from distinfer.models.locate import LocatedModel

# These decide only speed, policy or where things are. A file that a key points to counts by its content.
_NOT_OF_THE_RESULT = {
    *("model", "input", "output", "tolerance", "device", "backend", "shard", "batch"),
    *("parallel", "cluster", "max_failed", "partition", "tensorrt", "threads", "passes", "shapes", "onnxruntime"),
}


def fingerprint(job: Job, model: LocatedModel, binding: Binding, extensions: Iterable[Step]) -> dict[str, str]:
    """A digest for each thing, by a name that a message can use."""
    # Defaults are left out, so that a key added in a later release changes no fingerprint.
    keys = job.model_dump(
        mode="json",
        exclude_defaults=True,
        exclude={
            **dict.fromkeys(_NOT_OF_THE_RESULT, True),
            "feed": {"__all__": {"tokenizer"}},
            "fetch": {"__all__": {"tolerance"}},
        },
    )
    reading = job.input.model_dump(mode="json", exclude_defaults=True, include=set(ReaderOptions.model_fields))
    if job.input.format in ("csv", "tsv"):  # one file can be read as either
        reading["format"] = job.input.format
    return {
        "the model's graph or weights": model.files.key,
        "the tokenizer or the Python steps": digest(sorted(files.key for files in binding.files)),
        "the code of the operators or passes": digest([[step.name, step.files.key] for step in extensions]),
        **{f"the model's {name}": found for name, found in model.folder.consulted.items()},
        **{f"'{key}'": digest(keys.get(key)) for key in Job.model_fields if key not in _NOT_OF_THE_RESULT},
        "'output.format'": job.output.suffix,
        "the reader options of 'input'": digest(reading),
    }


def require_same(stored: dict[str, str], current: dict[str, str]) -> None:
    if changed := [name for name, found in stored.items() if current.get(name, found) != found]:
        raise Refused(
            f"the output holds results of another job: {' and '.join(changed)} changed. "
            "Use another output, or --overwrite to start afresh",
            ("output",),
        )
