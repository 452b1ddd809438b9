"""The glue between the libraries' calls, as generated kernels. Types and widths are compiled in; sizes are not."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from distinfer.backends.native.device import Term
from distinfer.backends.native.gpu.formulas import C_TYPES, Symbol
from distinfer.backends.native.numbers import FLOAT, Array, Formula
from distinfer.backends.native.windows import Window

WIDEST_NORM = 4096  # a warp holds a row in its registers
_BLOCK, _WARP = 256, 32
_EACH = 4  # elements for each thread of an element-wise kernel
_HEADERS = {"__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h", "__nv_fp8_e4m3": "cuda_fp8.h"}
_SHARED = """
template <class T, int N> struct alignas(sizeof(T) * N) Run { T at[N]; };
__device__ inline float warp_sum(float x) {
  for (int lanes = 16; lanes; lanes /= 2) x += __shfl_xor_sync(~0u, x, lanes);
  return x;
}"""


@functools.cache
def _compiled(parameters: str, body: str) -> Any:
    headers = "".join(f"#include <{header}>\n" for name, header in _HEADERS.items() if name in parameters + body)
    first = "const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;"
    source = f'{headers}{_SHARED}\nextern "C" __global__ void run({parameters}) {{\n{first}\n{body}\n}}\n'
    return cupy.RawKernel(source, "run", ("--std=c++17",))


def launch(body: str, threads: int, **arguments: Any) -> None:
    """Arrays become pointers, whole numbers `long long` and others `float`. The body starts knowing its `thread`."""
    parameters, values = [], []
    for name, given in arguments.items():
        value = np.int64(given) if isinstance(given, int) else np.float32(given) if isinstance(given, float) else given
        parameters.append(f"{C_TYPES[value.dtype]}{'' if isinstance(value, np.generic) else '* __restrict__'} {name}")
        values.append(value)
    if threads:
        _compiled(", ".join(parameters), body)((-(-threads // _BLOCK),), (_BLOCK,), tuple(values))


def strides_of(array: Array) -> list[int]:
    return [stride // array.dtype.itemsize for stride in array.strides]


def dense(array: Array) -> Array:
    """In row-major order, and aligned as the libraries and vector loads need it."""
    return array if array.flags.c_contiguous and array.data.ptr % 256 == 0 else array.copy("C")


def pointwise(formula: Formula, arrays: Sequence[Array]) -> Array:
    """The result lies in memory as its first whole input does, so channels that are last stay last."""
    given = {f"in{number}": array for number, array in enumerate(arrays) if array is not None}
    shape = np.broadcast_shapes(*(array.shape for array in given.values()))
    strides = {name: strides_of(cupy.broadcast_to(array, shape)) for name, array in given.items()}
    whole = (
        own for own in strides.values() if all(step > 0 or size == 1 for step, size in zip(own, shape, strict=True))
    )
    leading = next(whole, [0] * len(shape))
    order = sorted(range(len(shape)), key=lambda axis: -leading[axis])
    sizes, steps = _fewest_axes([shape[a] for a in order], {n: [own[a] for a in order] for n, own in strides.items()})
    count, lines, numbers = math.prod(shape), list[str](), dict[str, int]()
    index = "unsigned" if count < 1 << 31 else "unsigned long long"
    for axis in reversed(range(1, len(sizes))):
        lines.append(f"const {index} at{axis} = rest % ({index})size{axis}; rest /= ({index})size{axis};")
        numbers[f"size{axis}"] = sizes[axis]

    def loaded(name: str) -> Symbol:
        if steps[name] == [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]:
            return Symbol(lines, given[name].dtype, f"{name}[i]")
        moving = {axis: step for axis, step in enumerate(steps[name]) if step}
        numbers.update({f"{name}_step{axis}": step for axis, step in moving.items()})
        place = " + ".join(f"(long long){f'at{axis}' if axis else 'rest'} * {name}_step{axis}" for axis in moving)
        return Symbol(lines, given[name].dtype, f"{name}[{place or 0}]")

    last = formula(*(None if array is None else loaded(f"in{number}") for number, array in enumerate(arrays)))
    result = cupy.empty([shape[axis] for axis in order], last.dtype)
    body = f"""
#pragma unroll
for (int turn = 0; turn < {_EACH}; ++turn) {{
  const {index} i = (({index})blockIdx.x * {_EACH} + turn) * {_BLOCK} + threadIdx.x;
  if (i < count) {{ {index} rest = i; {" ".join(lines)} out[i] = {last.name}; }}
}}"""
    launch(body, -(-count // _EACH), out=result, count=count, **given, **numbers)
    return result.transpose([order.index(axis) for axis in range(len(shape))]) if shape else result


def _fewest_axes(sizes: list[int], strides: dict[str, list[int]]) -> tuple[list[int], dict[str, list[int]]]:
    merged, steps = list[int](), {name: list[int]() for name in strides}
    for axis, size in enumerate(sizes):
        if size == 1:
            continue
        joins = bool(merged) and all(steps[name][-1] == own[axis] * size for name, own in strides.items())
        merged.append(size * merged.pop() if joins else size)
        for name, own in strides.items():
            steps[name][len(merged) - 1 :] = [own[axis]]
    return merged, steps


def norm(
    terms: Sequence[Term], scale: Array, bias: Array, epsilon: float, dtype: np.dtype[Any], with_sum: bool
) -> list[Array]:
    """One warp sums a row of each term, and normalises it. All have the full width."""
    shape = np.broadcast_shapes(*(term.shape for term in terms))
    width, rows = shape[-1], math.prod(shape[:-1])
    run = next(run for run in (4, 2, 1) if width % run == 0)
    arrays = {"out": cupy.empty(shape, dtype), "scale": dense(scale)}
    arrays |= {"total": cupy.empty(shape, FLOAT)} if with_sum else {}
    arrays |= {} if bias is None else {"bias": dense(bias)}
    numbers, starts = {}, []
    for number, (values, ids) in enumerate(terms):
        repeated = _repeating(values, shape) if ids is None else _repeating(ids, shape[:-1])
        numbers[f"period{number}"] = repeated.size // (width if ids is None else 1)
        starts.append(f"long long row{number} = row % period{number};")
        arrays[f"term{number}"] = repeated if ids is None else dense(values)
        if ids is not None:  # an id beyond the table sounds the alarm, and must not be read
            arrays[f"ids{number}"], numbers[f"size{number}"] = repeated, len(values)
            starts.append(
                f"row{number} = ((long long)ids{number}[row{number}] % size{number} + size{number}) % size{number};"
            )

    def runs_of(name: str, row: str = "0") -> str:
        return f"((Run<{C_TYPES[arrays[name].dtype]}, {run}>*)({name} + {row} * {width}))[place]"

    def over_row(before: str, each: str, after: str = "") -> str:
        return f"""
#pragma unroll
for (int turn = 0; turn < {-(-width // run // _WARP)}; ++turn) {{
  const int place = turn * {_WARP} + threadIdx.x % {_WARP};
  if (place < {width // run}) {{
    {before}
#pragma unroll
    for (int n = 0; n < {run}; ++n) {{ float& x = held[turn].at[n]; {each} }}
    {after}
  }}
}}"""

    loads = " ".join(f"const auto t{n} = {runs_of(f'term{n}', f'row{n}')};" for n in range(len(terms)))
    summed = " + ".join(f"(float)t{n}.at[n]" for n in range(len(terms)))
    parameters = " ".join(f"const auto own_{name} = {runs_of(name)};" for name in ("scale", "bias") if name in arrays)
    scaled = f"x * factor * (float)own_scale.at[n]{' + (float)own_bias.at[n]' * (bias is not None)}"
    # The variance is of the centred values: the mean of squares would lose it where they lie far from zero.
    body = f"""
const long long row = thread / {_WARP};
if (row >= rows) return;
{" ".join(starts)}
Run<float, {run}> held[{-(-width // run // _WARP)}];
float sum = 0, squares = 0;
{over_row(loads, f"sum += x = {summed};", f"{runs_of('total', 'row')} = held[turn];" if with_sum else "")}
const float mean = warp_sum(sum) / {width};
{over_row("", "x -= mean; squares += x * x;")}
const float factor = 1 / sqrt(warp_sum(squares) / {width} + epsilon);
Run<{C_TYPES[dtype]}, {run}> result;
{over_row(parameters, f"result.at[n] = ({C_TYPES[dtype]})({scaled});", f"{runs_of('out', 'row')} = result;")}"""
    launch(body, rows * _WARP, rows=rows, epsilon=float(epsilon), **arrays, **numbers)
    return [arrays[name] for name in ("out", "total") if name in arrays]


def _repeating(array: Array, shape: tuple[int, ...]) -> Array:
    """So that it broadcasts to `shape` by starting over."""
    own = array.shape[next((axis for axis, size in enumerate(array.shape) if size != 1), array.ndim) :]
    return dense(array if own == shape[len(shape) - len(own) :] else cupy.broadcast_to(array, shape))


def weighted_sum(weights: Array, tokens: Array) -> Array:
    rows, length, width = tokens.shape
    result = cupy.empty((rows, 1, width), FLOAT)
    body = """
if (thread >= count) return;
const long long first = thread / width * length;
float sum = 0;
for (long long n = first; n < first + length; ++n) sum += weights[n] * (float)tokens[n * width + thread % width];
out[thread] = sum;"""
    sizes = {"count": result.size, "length": length, "width": width}
    launch(body, result.size, out=result, weights=dense(weights), tokens=dense(tokens), **sizes)
    return result


def pool(x: Array, window: Window, largest: bool, counts_padding: bool) -> Array:
    """Over two axes. The result has its channels last."""
    rows, channels, height, width = x.shape
    result = cupy.empty((rows, *window.places, channels), x.dtype)
    (kernel_y, kernel_x), (after_y, after_x) = window.kernel, window.after
    body = f"""
if (thread >= count) return;
const long long pixel = thread / channels, line = pixel / across;
const auto* plane = source + line / down * step0 + thread % channels * step1;
float found = {"-__int_as_float(0x7f800000)" if largest else 0}, counted = 0;
for (int i = 0; i < {kernel_y}; ++i) for (int j = 0; j < {kernel_x}; ++j) {{
  const long long y = line % down * {window.strides[0]} + i * {window.dilations[0]} - {window.before[0]};
  const long long x = pixel % across * {window.strides[1]} + j * {window.dilations[1]} - {window.before[1]};
  const bool inside = y >= 0 && y < height && x >= 0 && x < width;
  counted += {f"y < height + {after_y} && x < width + {after_x}" if counts_padding else "inside"};
  if (!inside) continue;
  const float value = (float)plane[y * step2 + x * step3];
  found = {"value > found || value != value ? value : found" if largest else "found + value"};
}}
out[thread] = ({C_TYPES[x.dtype]})({"found" if largest else "found / counted"});"""
    sizes = {"count": result.size, "channels": channels, "height": height, "width": width}
    sizes |= {"down": window.places[0], "across": window.places[1]}
    launch(body, result.size, out=result, source=x, **sizes, **{f"step{n}": s for n, s in enumerate(strides_of(x))})
    return result.transpose(0, 3, 1, 2)


def least(keys: Array, count: int) -> Array:
    """The places of the least fp32 keys of each row. A warp finds one after another."""
    result = cupy.empty((*keys.shape[:-1], count), np.int64)
    body = f"""
const long long row = thread / {_WARP};
if (row >= rows) return;
const float most = __int_as_float(0x7f800000);
float last = -most;
int last_place = -1;
for (int rank = 0; rank < count; ++rank) {{
  float best = most;
  int place = width;
  for (int n = threadIdx.x % {_WARP}; n < width; n += {_WARP}) {{
    const float given = keys[row * width + n], key = given != given ? most : given;
    const bool is_left = key > last || (key == last && n > last_place);
    if (is_left && (key < best || (key == best && n < place))) best = key, place = n;
  }}
  for (int lanes = 16; lanes; lanes /= 2) {{
    const float key = __shfl_xor_sync(~0u, best, lanes);
    const int n = __shfl_xor_sync(~0u, place, lanes);
    if (key < best || (key == best && n < place)) best = key, place = n;
  }}
  last = best, last_place = place;
  if (threadIdx.x % {_WARP} == 0) out[row * count + rank] = place;
}}"""
    rows = math.prod(keys.shape[:-1])
    launch(body, rows * _WARP, out=result, keys=dense(keys), rows=rows, width=keys.shape[-1], count=count)
    return result
