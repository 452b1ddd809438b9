"""A job's own operators and passes, found beside its file as its steps are."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from distinfer.cache import Cache
from distinfer.data.steps import Step
from distinfer.job.feed import PythonStep
from distinfer.job.schema import Job
from distinfer.runtime.machine import Extensions


def find_extensions(job: Job, folder: Path) -> dict[str, Step]:
    """By the operator's name, or the pass's own."""
    found = {name: (code, ("operators", name)) for name, code in job.operators.items()}
    found |= {code: (code, ("passes", "add")) for code in job.passes.add}
    return {name: Step.find(PythonStep(python=code), folder, at) for name, (code, at) in found.items()}


def open_extensions(job: Job, steps: dict[str, Step], cache: Cache, resources: ExitStack) -> Extensions:
    """Each is loaded when it is first called, since its files reach a node only after its worker has started."""
    lock = threading.Lock()

    @functools.cache
    def loaded(name: str) -> Callable[..., Any]:
        return resources.enter_context(steps[name].opened(cache))

    def call(name: str, /, *arguments: Any, **attributes: Any) -> Any:
        with lock:
            function = loaded(name)
        return function(*arguments, **attributes)

    return Extensions(
        *({name: functools.partial(call, name) for name in names} for names in (job.operators, job.passes.add))
    )
