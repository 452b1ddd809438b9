"""Runs a graph on the native backend, without a job around it."""

from functools import partial

import numpy as np

from distinfer.analysis.running import run_passes
from distinfer.analysis.simplify import remove_unused
from distinfer.backends.native.backend import Native
from distinfer.cache import Cache
from distinfer.program.graph import save
from distinfer.program.plan import Partition


def opened(program, on_gpu=False, lowering=None):
    """Gives a function from host arrays to host arrays, and how often each pass fired."""
    backend, fired = Native(cache := Cache(), on_gpu, "test"), {}
    if lowering:
        fired = {name: count for name, count in run_passes(program, backend.passes(lowering)).items() if count}
        remove_unused(program)
    loaded = backend.load(Partition("native", on_gpu, cache.add(partial(save, program)), (), (), {}, 0))
    if not on_gpu:
        return loaded.open(None), fired
    from distinfer.backends.cuda import Stream

    kernel = loaded.open(stream := Stream())

    def run(arrays):
        with stream:
            return stream.download(kernel(stream.upload([np.asarray(array) for array in arrays])))

    return run, fired
