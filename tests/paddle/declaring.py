"""How the cases are written. Only the recorder imports this, since it needs Paddle."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import paddle

IS_LEGACY = paddle.version.major == "2"
CASES = {}


@dataclass(frozen=True)
class Input:
    array: np.ndarray
    declared: list
    lod: list | None = None

    def sequences(self, *lod):
        return replace(self, lod=list(lod))


@dataclass(frozen=True)
class Case:
    inputs: list
    build: Callable
    traced: bool


def floats(*shape, low=-3, high=3, seed=0, dtype="float32"):
    """A negative size is declared as free."""
    array = np.random.default_rng(seed).uniform(low, high, np.abs(np.array(shape, int)))
    return Input(np.asarray(np.floor(array) if "int" in dtype else array, dtype), [max(size, -1) for size in shape])


def ints(*shape, low=0, high=3, seed=0, dtype="int64"):
    return floats(*shape, low=low, high=high, seed=seed, dtype=dtype)


def bools(*shape, seed=0):
    return replace(drawn := floats(*shape, seed=seed), array=drawn.array > 0)


def given(values, dtype="int64"):
    return Input(array := np.array(values, dtype), list(array.shape))


def weight(*shape, **settings):
    array = floats(*shape, **{"low": -1, "high": 1, "seed": sum(shape), **settings}).array
    return constant(array)


def constant(array, dtype="float32"):
    start = paddle.nn.initializer.Assign(array := np.asarray(array, dtype))
    return paddle.static.create_parameter(array.shape, dtype, default_initializer=start)


def case(name, inputs, build, traced=False, **grid):
    """One case for each combination of the values in `grid`, which `build` gets by name."""
    for values in itertools.product(*grid.values()):
        settings = dict(zip(grid, values, strict=True))
        label = ",".join([name, *(f"{key}={value}" for key, value in settings.items())]).replace(" ", "")
        assert label not in CASES, label
        CASES[label] = Case(inputs, functools.partial(build, **settings) if settings else build, traced)


def raw(kind, inputs, outputs="Out", dtype="float32", also="", **attributes):
    """Appends a legacy operator that today's functions do not, or not with these attributes. `also` are not fetched."""
    helper = paddle.base.layer_helper.LayerHelper(kind)
    made = {slot: helper.create_variable_for_type_inference(dtype) for slot in f"{outputs} {also}".split()}
    helper.append_op(type=kind, inputs=inputs, outputs=made, attrs=attributes)
    results = [made[slot] for slot in outputs.split()]
    return results if len(results) > 1 else results[0]
