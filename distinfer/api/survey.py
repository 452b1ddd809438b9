"""Runs one function on every node of a Ray cluster, taking nothing from the jobs that run there."""

from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distinfer.errors import one_line
from distinfer.fleet.ray_session import joined_ray

T = TypeVar("T")
_PATIENCE_SECONDS = 60
# Ray hides the GPUs from a task that reserves none.
_SEEING_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


def on_each_node(address: str, function: Callable[[], T]) -> tuple[list[T], dict[str, str]]:
    """The answers, and by each other node's address why it gave none."""
    answers: list[T] = []
    silent: dict[str, str] = {}
    with joined_ray(address):
        task: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1, runtime_env=_SEEING_GPUS)(function)
        asked = {
            task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(): node
            for node in ray.nodes()  # type: ignore[no-untyped-call]
            if node["Alive"]
        }
        ray.wait(list(asked), num_returns=len(asked), timeout=_PATIENCE_SECONDS)
        for answer, node in asked.items():
            try:
                answers.append(ray.get(answer, timeout=0))
            except ray.exceptions.GetTimeoutError:
                silent[node["NodeManagerAddress"]] = f"no answer in {_PATIENCE_SECONDS} s"
            except ray.exceptions.RayError as error:
                cause = one_line(str(error).strip().rpartition("\n")[2])
                is_absent = "No module named 'distinfer" in str(error)
                silent[node["NodeManagerAddress"]] = "install this release of distinfer there" if is_absent else cause
    return answers, silent
