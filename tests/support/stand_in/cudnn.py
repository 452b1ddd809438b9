"""cuDNN's graphs, computed by NumPy from their declared sizes and strides."""

import itertools
import types
import uuid

import ml_dtypes
import numpy as np
from scipy.special import softmax

from tests.support.stand_in import cupy
from tests.support.stand_in.nccl import memory_at

__version__ = "stand-in"
data_type = types.SimpleNamespace(FLOAT="f4", HALF="f2", BFLOAT16=ml_dtypes.bfloat16, INT32="i4")
heur_mode = types.SimpleNamespace(A=0, FALLBACK=1)
numerical_note = types.SimpleNamespace(TENSOR_CORE=0)
refused = set()  # operations that have no engine
_serialised = {}


class cudnnGraphNotSupportedError(Exception):
    pass


def backend_version():
    return 0


def create_handle():
    return 1


def set_stream(handle, stream):
    pass


class _Tensor:
    def __init__(self, compute=None, **facts):
        self.compute = compute or (lambda addresses: self.at(addresses).astype(float))
        vars(self).update(facts)

    def __getattr__(self, name):
        assert name in ("set_output", "set_dim", "set_stride", "set_uid", "set_data_type")
        return lambda value: setattr(self, name.removeprefix("set_"), value) or self

    def at(self, addresses):
        dtype, extent = np.dtype(self.data_type), 1 + np.dot(np.subtract(self.dim, 1), self.stride)
        assert addresses[self.uid] % 16 == 0
        flat = memory_at(addresses[self.uid], (extent * dtype.itemsize,), np.uint8)
        return np.ndarray(self.dim, dtype, flat, 0, np.multiply(self.stride, dtype.itemsize))


class pygraph:
    def __init__(self, handle, io_data_type=None, intermediate_data_type=None, compute_data_type=None):
        self._operations = []

    def tensor(self, name, uid, dim, stride, data_type):
        return _Tensor(uid=uid, dim=dim, stride=stride, data_type=data_type)

    def _add(self, name, function, *tensors):
        self._operations.append(name)
        self._result = _Tensor(lambda addresses: function(*(t and t.compute(addresses) for t in tensors)))
        return self._result

    def conv_fprop(self, image, weight, pre_padding, post_padding, stride, dilation):
        assert image.stride[1] == weight.stride[1] == 1, "channels come last"

        def convolve(x, w):
            x = np.pad(x, [(0, 0), (0, 0), *zip(pre_padding, post_padding, strict=True)])
            spans = (np.array(w.shape[2:]) - 1) * dilation + 1
            met = np.lib.stride_tricks.sliding_window_view(x, spans, (2, 3))
            met = met[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
            groups = x.shape[1] // w.shape[1]
            pairs = zip(np.split(met, groups, 1), np.split(w, groups), strict=True)
            return np.concatenate([np.einsum("nchwij,kcij->nkhw", *pair, optimize=True) for pair in pairs], 1)

        return self._add("conv", convolve, image, weight)

    def add(self, a, b):
        return self._add("add", np.add, a, b)

    def bias(self, input, bias):
        return self._add("bias", np.add, input, bias)

    def relu(self, input):
        return self._add("relu", lambda x: np.fmax(x, 0), input)

    def sdpa(self, q, k, v, attn_scale, generate_stats, use_padding_mask, use_causal_mask, **more):
        if q.data_type == "f4" or q.dim[3] % 8 or any(tensor.stride[3] != 1 for tensor in (q, k, v)):
            raise cudnnGraphNotSupportedError
        assert use_padding_mask == ("seq_len_q" in more) == ("seq_len_kv" in more)

        def attend(q, k, v, bias, query_counts, key_counts):
            k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
            scores = q @ k.swapaxes(2, 3) * attn_scale + (0 if bias is None else bias)
            seen = np.tri(*scores.shape[2:], dtype=bool) if use_causal_mask else True
            seen = seen & (np.arange(k.shape[2]) < key_counts) if use_padding_mask else seen
            result = softmax(np.where(seen, scores, -np.inf), -1) @ v
            return (
                np.where(np.arange(q.shape[2])[:, None] < query_counts, result, np.nan) if use_padding_mask else result
            )

        name = "attention" + " by lengths" * use_padding_mask + " with bias" * ("bias" in more)
        return self._add(name, attend, q, k, v, *map(more.get, ("bias", "seq_len_q", "seq_len_kv"))), None

    def check_support(self):
        if not refused.isdisjoint(self._operations):
            raise cudnnGraphNotSupportedError

    def build_plans(self):
        cupy.calls["cudnn plan"] += 1

    def validate(self, *_):
        pass

    build_operation_graph = create_execution_plans = deselect_numeric_notes = validate

    def get_workspace_size(self):
        return 100

    def serialize(self):
        _serialised[name := uuid.uuid4().bytes] = self
        return list(name)

    def deserialize(self, handle, data):
        if data not in _serialised:
            raise RuntimeError("a plan of another process")
        vars(self).update(vars(_serialised[data]))

    def execute(self, addresses, workspace, handle):
        assert sorted(addresses) == list(itertools.islice(itertools.count(1), self._result.uid))
        cupy.calls[f"cudnn {'+'.join(self._operations)}"] += 1

        def work():
            result, target = self._result.compute(addresses), self._result.at(addresses)
            assert result.shape == target.shape
            with np.errstate(over="ignore"):
                np.copyto(target, result, "unsafe")

        cupy.queue(work)
