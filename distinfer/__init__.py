"""Distributed batch inference: score an Arrow dataset with a model, in order and exactly once."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from distinfer.errors import DistinferError, JobFailed, Refused, TryLater

if TYPE_CHECKING:
    from distinfer.api.detach import detach
    from distinfer.api.doctor import doctor
    from distinfer.api.init import init
    from distinfer.api.plan import plan
    from distinfer.api.predictor.predictor import Predictor
    from distinfer.api.profile import profile
    from distinfer.api.status import status
    from distinfer.api.submit import submit

__version__ = "0.2.0"
__all__ = [
    "DistinferError",
    "JobFailed",
    "Predictor",
    "Refused",
    "TryLater",
    "detach",
    "doctor",
    "init",
    "plan",
    "profile",
    "status",
    "submit",
]

# These libraries call home unless told otherwise before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `distinfer --help` pays for no library.
    if name == "Predictor":
        return importlib.import_module("distinfer.api.predictor.predictor").Predictor
    if name in __all__:
        return getattr(importlib.import_module(f"distinfer.api.{name}"), name)
    raise AttributeError(f"module 'distinfer' has no attribute {name!r}")
