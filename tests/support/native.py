"""Runs a graph on the native backend, without a job around it."""

from functools import partial

import numpy as np

from distinfer.analysis.running import PassRunner
from distinfer.analysis.simplify import remove_unused
from distinfer.backends.native.backend import Native
from distinfer.cache import Cache
from distinfer.program.graph import save
from distinfer.program.plan import Partition


def backend(on_gpu):
    return Native(Cache(), on_gpu, "test")


def opened(program, on_gpu=False, lowering=None, lane=(None, None)):
    """Gives a function from host arrays to host arrays, and how often each pass fired."""
    own, fired = lane[0] or backend(on_gpu), {}
    if lowering:
        fired = {name: count for name, count in PassRunner()(program, own.passes(lowering)).items() if count}
        remove_unused(program)
    loaded = own.load(Partition("native", on_gpu, Cache().add(partial(save, program)), (), (), {}, 0))
    if not on_gpu:
        return loaded.open(None), fired
    from distinfer.backends.cuda import Stream

    kernel = loaded.open(stream := lane[1] or Stream())

    def run(arrays):
        with stream:
            return stream.download(kernel(stream.upload([np.asarray(array) for array in arrays])))

    return run, fired
