"""Cases written with Paddle's own functions, which both releases export."""

import functools

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.vision import ops

from tests.paddle.declaring import IS_LEGACY, bools, case, constant, floats, given, ints, raw, weight

BOTH = [False, True]
X, Y = floats(-2, 3, 4), floats(-2, 3, 4, seed=1)
POSITIVE, UNIT = floats(-2, 3, 4, low=1.1, high=4), floats(-2, 3, 4, low=0.05, high=0.95)
WHOLE, DIVISOR = ints(-2, 6, low=-9, high=9), given([[2, -2, 3, -3, 4, -5]])
IMAGE, FIXED_IMAGE, VOLUME = floats(-2, 4, -7, -6), floats(-2, 4, 7, 6), floats(-1, 2, -4, -5, -4)


def each(module, names, inputs):
    for name in names.split():
        case(name, inputs, getattr(module, name))


def channels_last(function):
    return lambda x, **settings: function(x.transpose([0, 2, 3, 1]), data_format="NHWC", **settings)


# Element by element
each(paddle, "abs ceil floor exp expm1 erf sign sin cos tan atan sinh cosh tanh asinh square trunc", [X])
each(paddle, "log log2 log10 log1p sqrt rsqrt reciprocal acosh", [POSITIVE])
each(paddle, "asin acos atanh", [UNIT])
each(paddle, "isnan isinf isfinite", [given([1, np.nan, np.inf, -np.inf], "float32")])
each(F, "relu sigmoid softsign silu swish mish log_sigmoid tanhshrink", [X])
each(F, "relu6 hardswish", [floats(-2, 12, low=-8, high=8)])
each(paddle, "add subtract multiply divide maximum minimum remainder", [X, floats(3, 1, seed=1)])
each(paddle, "fmax fmin", [given([1, np.nan, 3, 0], "float32"), given([2, 1, np.nan, -1], "float32")])
each(paddle, "equal not_equal less_than less_equal greater_than greater_equal", [ints(-2, 6), ints(6, seed=1)])
each(paddle, "logical_and logical_or logical_xor", [bools(-2, 6), bools(6, seed=1)])
each(paddle, "bitwise_and bitwise_or bitwise_xor floor_divide", [WHOLE, DIVISOR])
each(paddle, "logical_not", [bools(-2, 6)])
each(paddle, "bitwise_not", [WHOLE])
case("round", [given([-2.5, -1.5, -0.4, 0.5, 1.5, 2.5, 2.6], "float32")], paddle.round)
case("bitwise bools", [bools(6), bools(6, seed=1)], lambda x, y: [x & y, x | y, x ^ y, ~x, x == y, x != y])
case("whole numbers", [WHOLE, DIVISOR], lambda x, y: [x % y, x * y + 2, paddle.maximum(x, y), x.abs(), -x])
case("elementwise_pow", [POSITIVE, Y], paddle.pow)
case("pow", [POSITIVE], paddle.pow, y=[2, -0.5, 1.7])
case("gelu", [X], F.gelu, approximate=BOTH)
case("leaky_relu", [X], F.leaky_relu, negative_slope=[0.01, 0.3])
case("elu", [X], F.elu, alpha=[1.0, 0.4])
case("celu", [X], F.celu, alpha=[1.0, 0.4])
case("selu", [X], F.selu, scale=[1.05, 1.5], alpha=[0.8])
case("hardtanh", [X], F.hardtanh, min=[-1.0, 0.5], max=[2.0])
case("hardsigmoid", [X], F.hardsigmoid, slope=[0.2, 0.5], offset=[0.5, 0.1])
case("hardshrink", [X], F.hardshrink, threshold=[0.5, 2.0])
case("softshrink", [X], F.softshrink, threshold=[0.5, 2.0])
case("thresholded_relu", [X], F.thresholded_relu, threshold=[-1.0, 1.0])
case("softplus", [X], F.softplus, beta=[1, 2.5], threshold=[20, 1])
case("stanh", [X], paddle.stanh, scale_a=[0.3], scale_b=[2.0])
case("logit", [UNIT], paddle.logit, eps=[None, 0.2])
case("prelu", [IMAGE], lambda x, count: F.prelu(x, weight(count)), count=[1, 4])
case("prelu NHWC", [IMAGE], channels_last(lambda x, **layout: F.prelu(x, weight(4), **layout)))
case("softmax", [X], F.softmax, axis=[-1, 0, 1])
case("log_softmax", [X], F.log_softmax, axis=[-1, 1])
case("maxout", [IMAGE], F.maxout, groups=[2])
case("dropout", [X], F.dropout, p=[0.3], training=[False], mode=["upscale_in_train", "downscale_in_infer"])
case("scale", [X], paddle.scale, scale=[-2.5], bias=[0.0, 0.7], bias_after_scale=BOTH)
case("scale by tensor", [X, given([1.5], "float32")], lambda x, factor: paddle.scale(x, factor, 1.0))
case("increment", [given([3])], lambda x: paddle.increment(x * 2, 2.0) * 2)
case("add_n", [X, Y], lambda x, y: paddle.add_n([x, y, x]))
case("clip", [X], paddle.clip, min=[None, -1.0], max=[None, 0.5])
case("clip whole numbers", [WHOLE], paddle.clip, min=[None, -2], max=[None, 3])
case("clip by tensors", [X, given([-1], "float32"), given([2], "float32")], paddle.clip)
case("cast", [X], paddle.cast, dtype=["int32", "int64", "bool", "float64"])
case("cast to half", [given([0.5, -1024], "float32")], paddle.cast, dtype=["float16"])
case("where", [bools(-2, 3, 4), X, Y], paddle.where)
case(
    "where of bools", [bools(6), bools(6, seed=1), bools(6, seed=2)], lambda c, x, y: paddle.where(c, x * 1.0, y * 1.0)
)
case("masked_fill", [X, bools(3, 4)], paddle.masked_fill, value=[-7.0])

# Products
case("matmul", [floats(-2, 3, 3), floats(3, 3, seed=1)], paddle.matmul, transpose_x=BOTH, transpose_y=BOTH)
case("matmul of vectors", [X, floats(4), floats(3)], lambda x, a, b: [x @ a, b @ x, a @ a])
case("bmm", [X, floats(-2, 4, 2)], paddle.bmm)
case("mv", [floats(-3, 4), floats(4)], paddle.mv)
case("dot", [floats(-2, 4), floats(-2, 4, seed=1)], paddle.dot)
case("addmm", [floats(2, 2), floats(2, 3), floats(3, 2)], paddle.addmm, beta=[0.5], alpha=[2.0])
case("linear", [X], lambda x: F.linear(x, weight(4, 5), weight(5)))
if not IS_LEGACY:
    case("linear_v2", [X], lambda x, turned: paddle._C_ops.linear_v2(x, weight(4, 4), weight(4), turned), turned=BOTH)
    case("mean_all", [X], paddle._C_ops.mean_all)
case("einsum", [X, Y], lambda x, y, to: paddle.einsum(to, x, y), to=["bik,bjk->bij", "...k,...k->..."])
case("embedding", [ints(-2, -5, high=4)], lambda x, at: F.embedding(x, weight(4, 3), at), at=[None, 2, -1])

# Convolution and pooling
PADDINGS = [0, [1, 2], [1, 0, 2, 1], "SAME", "VALID"]
for label, image in (("", IMAGE), (" fixed", FIXED_IMAGE)):
    case(
        f"conv2d{label}", [image], lambda x, **s: F.conv2d(x, weight(2, 4, 3, 2), **s), padding=PADDINGS, stride=[1, 2]
    )
    case(f"adaptive_avg{label}", [image], F.adaptive_avg_pool2d, output_size=[1, (7, 3), (3, 4), (9, 1)])
    case(f"adaptive_max{label}", [image], F.adaptive_max_pool2d, output_size=[1, (7, 3), (3, 4)])
    case(
        f"avg_pool2d SAME{label}", [image], F.avg_pool2d, kernel_size=[3], stride=[2], padding=["SAME"], exclusive=BOTH
    )
    case(f"max_pool2d SAME{label}", [image], F.max_pool2d, kernel_size=[3], stride=[1, 2], padding=["SAME"])
case(
    "conv2d", [IMAGE], lambda x, **s: F.conv2d(x, weight(2, 4, 3, 2), weight(2), **s), dilation=[2], padding=[1, "SAME"]
)
case("conv2d", [IMAGE], lambda x, groups: F.conv2d(x, weight(4, 4 // groups, 3, 3), groups=groups), groups=[2, 4])
case("conv2d NHWC", [IMAGE], channels_last(lambda x, **s: F.conv2d(x, weight(2, 4, 3, 2), padding=[1, 2], **s)))
case("conv1d", [X], lambda x: F.conv1d(x, weight(2, 3, 2), padding=1))
case(
    "conv3d",
    [VOLUME],
    lambda x, **s: F.conv3d(x, weight(2, 2, 2, 3, 2), **s),
    padding=[[1, 0, 2], "SAME"],
    stride=[1, 2],
)


def transposed(x, groups=1, **settings):
    return F.conv2d_transpose(x, weight(4, 1, 3, 2), groups=groups, **settings)


case("conv2d_transpose", [FIXED_IMAGE], transposed, padding=PADDINGS, stride=[1, 2])
case("conv2d_transpose", [IMAGE], transposed, stride=[2], groups=[2, 4], dilation=[1, 2], output_padding=[0, [1, 0]])
case("conv2d_transpose", [IMAGE], transposed, stride=[2], output_size=[[15, 13], [16, 12]])
case("conv2d_transpose NHWC", [IMAGE], channels_last(transposed), stride=[2])
case(
    "conv3d_transpose",
    [VOLUME],
    lambda x, **s: F.conv3d_transpose(x, weight(2, 1, 2, 3, 2), **s),
    stride=[2],
    padding=[1],
)
case(
    "deform_conv2d",
    [floats(-1, 4, 5, 5), floats(-1, 16, 3, 3, seed=1), floats(-1, 8, 3, 3, low=0, high=1)],
    lambda x, offset, mask: ops.deform_conv2d(
        x, offset, weight(2, 4, 2, 2), stride=2, padding=1, deformable_groups=2, mask=mask
    ),
)
case("unfold", [IMAGE], F.unfold, kernel_sizes=[[3, 2]], strides=[1, 2], paddings=[[1, 0, 1, 0]], dilations=[1, 2])
WINDOWS = {"kernel_size": [3], "stride": [2], "padding": [0, 1, [1, 0, 0, 1]], "ceil_mode": BOTH}
case("max_pool2d", [IMAGE], F.max_pool2d, **WINDOWS)
case("avg_pool2d", [IMAGE], F.avg_pool2d, **WINDOWS, exclusive=BOTH)
# Rounding up adds a window behind the input.
for window in ((2, 2, 1), (2, 3, 1), (1, 2, 0)):
    pools = [F.max_pool2d, *(functools.partial(F.avg_pool2d, exclusive=own) for own in BOTH)]
    case(
        f"pools with an empty window,{window}",
        [IMAGE, FIXED_IMAGE],
        lambda *images, w=window, pools=pools: [pool(x, *w, ceil_mode=True) for x in images for pool in pools],
    )
case("max_pool2d NHWC", [IMAGE], channels_last(F.max_pool2d), kernel_size=[2])
case("max_pool3d", [VOLUME], F.max_pool3d, kernel_size=[2], stride=[2], ceil_mode=BOTH)
case("avg_pool3d", [VOLUME], F.avg_pool3d, kernel_size=[3], stride=[2], padding=[1], exclusive=BOTH)
case("adaptive_max_pool3d", [VOLUME], F.adaptive_max_pool3d, output_size=[(2, 3, 3)])
case("adaptive_avg_pool3d", [VOLUME], F.adaptive_avg_pool3d, output_size=[1, (2, 3, 3)])


# Normalisation
def batch_norm(x, **settings):
    moments = weight(4), weight(4, low=0.01, high=0.2)
    return F.batch_norm(x, *moments, weight(4, seed=1), weight(4, seed=2), **settings)


case("batch_norm", [IMAGE], batch_norm, epsilon=[1e-5, 1e-3], use_global_stats=[None, True] + [False] * (not IS_LEGACY))
case("batch_norm NHWC", [IMAGE], channels_last(batch_norm))
case("batch_norm of rows", [floats(-3, 4)], batch_norm)
case("layer_norm", [X], lambda x, **s: F.layer_norm(x, [4], weight(4), weight(4, seed=1), **s), epsilon=[1e-5, 1e-3])
case(
    "layer_norm of two axes", [X], lambda x: [F.layer_norm(x, [3, 4], weight(12), weight(12)), F.layer_norm(x, [3, 4])]
)
case("instance_norm", [IMAGE], lambda x: [F.instance_norm(x, weight=weight(4), bias=weight(4, seed=1), eps=0.1)])
case("instance_norm plain", [IMAGE], F.instance_norm)


def group_norm(x, groups, **settings):
    starts = {key: paddle.nn.initializer.Uniform() for key in ("weight_attr", "bias_attr")}
    return paddle.nn.GroupNorm(groups, 4, 0.01, **starts, **settings)(x)


case("group_norm", [IMAGE], group_norm, groups=[1, 2, 4])
case("group_norm NHWC", [FIXED_IMAGE], channels_last(group_norm), groups=[2])
case("normalize", [X], F.normalize, p=[1, 2], axis=[1, -1])
case("p_norm", [X], paddle.linalg.norm, p=[0, 3, np.inf, -np.inf], axis=[1], keepdim=BOTH)
case("frobenius_norm", [X], paddle.linalg.norm, p=["fro"], axis=[None, [1, 2]])

# Resampling
SMALL = floats(-1, 2, -4, -5)
for target in ({"size": [[7, 3], [1, 9]]}, {"scale_factor": [2, [1.7, 0.7]]}):
    case("nearest", [SMALL], F.interpolate, **target)
    case("bilinear", [SMALL], F.interpolate, mode=["bilinear"], align_corners=BOTH, align_mode=[0, 1], **target)
for target in ({"size": [[7, 3]]}, {"scale_factor": [2, [1.7, 0.7]]}):
    case("bicubic", [SMALL], F.interpolate, mode=["bicubic"], align_corners=BOTH, **target)
case("bilinear NHWC", [SMALL], channels_last(F.interpolate), mode=["bilinear"], size=[[6, 7]])
case("bilinear to a tensor", [SMALL, given([6, 7], "int32")], F.interpolate, mode=["bilinear"])
case("nearest to sizes", [SMALL, IMAGE], lambda x, like: F.interpolate(x, [paddle.shape(like)[2], 3]))
case("nearest by a tensor", [SMALL, given([2, 3], "float32")], lambda x, by: F.interpolate(x, scale_factor=by))
case("linear", [X], F.interpolate, mode=["linear"], size=[[7]], data_format=["NCW"], align_corners=BOTH)
case("trilinear", [VOLUME], F.interpolate, mode=["trilinear"], size=[[3, 6, 5]], data_format=["NCDHW"])
GRID = floats(-1, 3, 4, 2, low=-1.4, high=1.4)
SAMPLING = {"mode": ["bilinear", "nearest"], "padding_mode": ["zeros", "border", "reflection"], "align_corners": BOTH}
case("grid_sample", [SMALL, GRID], F.grid_sample, **SAMPLING)
case("pad", [X], F.pad, pad=[[0, 1, 2, 0, 1, 3]], value=[0.0, 1.5])
case(
    "pad image", [SMALL], F.pad, pad=[[1, 2, 0, 3]], mode=["constant", "reflect", "replicate", "circular"], value=[2.0]
)
case("pad NHWC", [SMALL], channels_last(F.pad), pad=[[1, 2, 0, 3]])
case("pad by a tensor", [VOLUME, given([1, 0, 0, 2, 1, 1], "int32")], F.pad, data_format=["NCDHW"])
for function, key in (
    (F.pixel_shuffle, "upscale_factor"),
    (F.pixel_unshuffle, "downscale_factor"),
    (F.channel_shuffle, "groups"),
):
    case(function.__name__, [floats(-1, 8, 4, 2)], function, **{key: [2]})
    case(f"{function.__name__} NHWC", [floats(-1, 8, 4, 2)], channels_last(function), **{key: [2]})
case("temporal_shift", [floats(-6, 8, 2, 2)], F.temporal_shift, seg_num=[3], shift_ratio=[0.25, 0.2])
case("affine_grid", [floats(-2, 2, 3)], F.affine_grid, out_shape=[[2, 1, 3, 4]], align_corners=BOTH)

# Reductions
for name in ["sum", "mean", "max", "min", "prod", "logsumexp"]:
    case(name, [X], getattr(paddle, name), axis=[None, -1, [0, 2]], keepdim=BOTH)
each(paddle, "amax amin", [X])
case("all", [bools(-4, 2)], paddle.all, axis=[None, 1], keepdim=BOTH)
case("any", [bools(-4, 2)], paddle.any, axis=[None, 1])
case("sum of others", [bools(-2, 5), ints(-2, 5, dtype="int32")], lambda b, i: [b.sum(1), i.sum(), i.sum(0, "float32")])
case("cumsum", [X], paddle.cumsum, axis=[None, 1, -1])
case("argmax", [X], paddle.argmax, axis=[None, 1, -1], keepdim=BOTH)
case("argmin", [X], paddle.argmin, axis=[0], dtype=["int32", "int64"])
case("topk", [X], paddle.topk, k=[2], axis=[None, 1], largest=BOTH)
case("topk by a tensor", [X, given([3], "int32")], paddle.topk)
case("sort", [X], lambda x, **s: [paddle.argsort(x, **s), paddle.sort(x, **s)], axis=[-1, 1], descending=BOTH)

# Shapes
case("shape", [IMAGE], lambda x: [paddle.shape(x), paddle.numel(x), paddle.shape(x)[1:3] * 2])
case("reshape", [X], paddle.reshape, shape=[[-1], [0, -1], [0, 0, 2, 2], [4, -1, 3]])
case("reshape to a tensor", [X, given([6, -1], "int32")], paddle.reshape)
case("reshape to sizes", [IMAGE], lambda x: x.reshape([paddle.shape(x)[3], 4, paddle.shape(x)[0], -1]))
case("transpose", [X], paddle.transpose, perm=[[2, 0, 1], [0, 1, 2]])
case("squeeze", [floats(-2, 1, 3, 1)], paddle.squeeze, axis=[None, 1, [1, -1], [2, 3]])
case("squeeze a free axis", [floats(-1, 3)], paddle.squeeze, axis=[0])
case("unsqueeze", [X], paddle.unsqueeze, axis=[0, -1, [1, 2], [2, 0], [-1, -1]])
case("flatten", [IMAGE], paddle.flatten, start_axis=[0, 1, 2], stop_axis=[2, -1])
case("concat", [X, Y], lambda x, y, axis: paddle.concat([x, y, x], axis), axis=[0, 1, -1])
case("stack", [X, Y], lambda x, y, axis: paddle.stack([x, y], axis), axis=[0, 2, -1])
case("split", [X], paddle.split, num_or_sections=[2, [1, 3], [1, -1, 2]], axis=[-1])
case("split a free axis", [IMAGE], paddle.split, num_or_sections=[3, [2, -1]], axis=[3])
case("unstack", [X], lambda x, axis: [*paddle.unstack(x, axis), *paddle.unbind(x, axis)], axis=[1, -1])
case("tile", [X], paddle.tile, repeat_times=[[2], [2, 1, 2], [2, 1, 1, 1]])
case("tile by sizes", [floats(1, 4), X], lambda x, like: x.tile([paddle.shape(like)[0], 1, 1]))
case("expand", [floats(-2, 1, 4)], paddle.expand, shape=[[-1, 3, -1], [2, 2, 2, 4]])
case("expand to a tensor", [floats(2, 1, 4), given([-1, 3, 4], "int32")], paddle.expand)
case("expand_as", [floats(1, 4), X], paddle.expand_as)
case("meshgrid", [floats(-2), floats(3), floats(-4)], paddle.meshgrid)
case("repeat_interleave", [X], paddle.repeat_interleave, repeats=[2], axis=[None, 0, 2])
case("triangle", [X], lambda x, diagonal: [paddle.tril(x, diagonal), paddle.triu(x, diagonal)], diagonal=[-1, 0, 2])

# Slices and indices
INDICES = {
    "range": np.s_[:, 1:3],
    "from the end": np.s_[..., -3:-1],
    "one": np.s_[1, :, -1],
    "all dropped": np.s_[1, 2, 3],
    "steps": np.s_[:, ::2, 1::2],
    "backwards": np.s_[:, ::-1, 3:0:-2],
    "new axis": np.s_[:, None, 1],
    "past the end": np.s_[:, 1:99],
}


def assigned(x, value, index):
    return paddle.static.setitem(x + 0, INDICES[index], value)


case("getitem", [X], lambda x, index: x[INDICES[index]], index=list(INDICES))
case("setitem", [X], assigned, value=[2.5], index=list(INDICES))
case("setitem row", [X, floats(4, seed=1)], assigned, index=["range", "new axis", "past the end"])
case("setitem column", [X, floats(3, seed=1)], assigned, index=["one"])
case("getitem by a tensor", [X, given(1)], lambda x, i: [x[:, i], x[:, i:], x[:, :, : i + 1]])
case("setitem by a tensor", [X, given(1), floats(-2, 4)], lambda x, i, v: paddle.static.setitem(x + 0, np.s_[:, i], v))
case(
    "getitem by tensors",
    [floats(2, 3, 4), given([1, 0, 1]), bools(2, 3)],
    lambda x, i, mask: [x[i], x[i, i], x[:, i], x[mask]],
)
case("setitem by a mask", [floats(2, 3, 4), bools(2, 3)], lambda x, mask: paddle.static.setitem(x + 0, mask, 0.5))
case(
    "index_put",
    [X, given([1, 0]), floats(4)],
    lambda x, i, v, **s: paddle.index_put(x, (i, i), v, **s),
    accumulate=BOTH,
)
case("slice", [X, given([1, -3], "int32"), given([3, 9], "int32")], lambda x, a, b: paddle.slice(x, [1, 2], a, b))
case("strided_slice", [X], paddle.strided_slice, axes=[[2]], starts=[[3], [-2]], ends=[[0], [-9]], strides=[[-1], [-2]])
case("crop", [X], paddle.crop, shape=[[2, 2, -1]], offsets=[None, [0, 1, 1]])
case("flip", [X], paddle.flip, axis=[[0], [1, -1]])
case("roll", [X], paddle.roll, shifts=[1, -5, 4], axis=[None, 2])
case("roll two axes", [X, given([1, -1])], paddle.roll, axis=[[0, 1]])
case("gather", [X, ints(-5, high=2)], paddle.gather, axis=[0, 2])
case("gather by a scalar or a column", [X, given(1), given([[1], [0]])], lambda x, a, b: [x.gather(a), x.gather(b)])
case("index_select", [X, ints(-5)], paddle.index_select, axis=[1, -1])
case("gather_nd", [X, ints(-3, 2, 2, high=2, dtype="int32")], paddle.gather_nd)
case("take_along_axis", [floats(2, 3, 4), ints(2, 3, 4, high=2)], paddle.take_along_axis, axis=[0, -1])
case("take_along_axis spread", [floats(2, 3, 4), ints(1, 2, 1)], paddle.take_along_axis, axis=[1])
case("index_sample", [floats(-2, 5), ints(-2, 3, high=5)], paddle.index_sample)
PLACES = [floats(2, 4), given([[0, 2], [3, 1]]), floats(2, 2, seed=1)]
case("put_along_axis", PLACES, paddle.put_along_axis, axis=[1], reduce=["assign", "add", "mul"], broadcast=[False])
case("scatter", [floats(-4, 2), given([2, 0, 2]), floats(3, 2, seed=1)], paddle.scatter, overwrite=BOTH)
case("scatter_nd_add", [X, given([[1, 2], [0, 0], [1, 2]]), floats(3, 4)], paddle.scatter_nd_add)
case("nonzero", [bools(-2, 5)], paddle.nonzero)
case("masked_select", [X, bools(-2, 3, 4, seed=1)], paddle.masked_select)
case("one_hot", [ints(-2, 3)], F.one_hot, num_classes=[4])

# Creation
case("full", [X], lambda x, **s: paddle.full([paddle.shape(x)[0], 2], **s), fill_value=[0, 7], dtype=["int64", "bool"])
case("full floats", [X], lambda x, value: x[0, 0] + paddle.full([4], value), value=[0.1, -np.inf])
case(
    "full of a tensor",
    [given([2.5], "float32"), given([2, 3], "int32")],
    lambda value, shape: paddle.full(shape, value),
)
case("full_like", [X], paddle.full_like, fill_value=[3], dtype=[None, "int32"])
if IS_LEGACY:  # Paddle 3 cannot run its own export of this
    case("empty", [X], lambda x: [paddle.ones_like(e) for e in (paddle.empty(paddle.shape(x)), paddle.empty_like(x))])
case(
    "assign_value",
    [X],
    lambda x, t: x + paddle.assign(np.arange(4).astype(t)).cast("float32"),
    t=["int64", "float32", "bool"],
)
case(
    "arange",
    [given([7])],
    lambda n, **s: paddle.arange(end=n, **s),
    start=[0, 2],
    step=[1, 3],
    dtype=["int64", "float32"],
)
case("linspace", [given([5], "int32")], lambda n, dtype: paddle.linspace(-2, 7, n, dtype), dtype=["float32", "int32"])
case("eye", [floats(3, 1)], lambda x, columns: x * paddle.eye(3, columns), columns=[None, 4])
case("sequence_mask", [given([2, 0, 3])], F.sequence_mask, maxlen=[None, 5], dtype=["int64", "float32"])


# Recurrent layers
def recurrent(x, lengths=None, *, cell, **settings):
    layer = getattr(paddle.nn, cell)(4, 3, **settings)
    layer.eval()
    return paddle.utils.flatten(layer(x, sequence_length=lengths))


CELLS = ["SimpleRNN", "GRU", "LSTM"]
case("rnn", [floats(-2, -3, 4)], recurrent, cell=CELLS, direction=["forward", "bidirect"], num_layers=[1, 2])
case("rnn", [floats(-2, -3, 4)], recurrent, cell=["SimpleRNN"], activation=["relu"], time_major=BOTH)
case("rnn with lengths", [floats(2, 3, 4), given([2, 3], "int32")], recurrent, cell=CELLS, direction=["bidirect"])
case(
    "viterbi_decode",
    [floats(-3, -5, 4), given([3, 1, 4])],
    lambda scores, lengths, **s: paddle.text.viterbi_decode(scores, weight(4, 4), lengths, **s),
    include_bos_eos_tag=BOTH,
)

# Detection
CORNERS = floats(-2, 12, 4, low=0, high=20)
CORNERS.array[..., 2:] += CORNERS.array[..., :2] + 8
SCORES = floats(-2, 3, 12, low=0, high=1, seed=1)
SIZES = given([[60, 90], [100, 70]], "int32")


def yolo_box(x, sizes, **settings):
    own = x if settings.get("iou_aware") else x[:, 2:]
    return ops.yolo_box(own, sizes, [10, 13, 30, 25], 2, 0.4, 16, **settings)


case("yolo_box", [floats(-2, 16, 3, 3), SIZES], yolo_box, clip_bbox=BOTH, scale_x_y=[1.0, 1.2])
case("yolo_box", [floats(-2, 16, -2, -3), SIZES], yolo_box, iou_aware=BOTH, iou_aware_factor=[0.3])
case(
    "prior_box",
    [floats(-1, 1, -2, -3), floats(-1, 1, -8, -9)],
    lambda x, image, flip, **s: ops.prior_box(x, image, [2.0, 4.0], [5.0, 6.0], [2.0, 1.0], flip=flip, clip=flip, **s),
    flip=BOTH,
    steps=[[0.0, 0.0], [2.0, 3.0]],
    min_max_aspect_ratios_order=BOTH,
)
PRIORS = given(CORNERS.array[0, :3], "float32")
case(
    "box_coder decode",
    [PRIORS, floats(3, 4, low=0.1, high=0.3), floats(-3, 3, 4)],
    ops.box_coder,
    code_type=["decode_center_size"],
    box_normalized=BOTH,
    axis=[0, 1],
)
case(
    "box_coder encode",
    [PRIORS, given(CORNERS.array[1, :2], "float32")],
    lambda priors, boxes, **s: ops.box_coder(priors, [0.1, 0.1, 0.2, 0.2], boxes, **s),
    box_normalized=BOTH,
)
case(
    "roi_align",
    [IMAGE, given([[0, 1, 9, 8], [2, 2, 2.5, 11], [3, 0, 14, 5]], "float32"), given([1, 2], "int32")],
    ops.roi_align,
    output_size=[(2, 3)],
    spatial_scale=[0.5],
    sampling_ratio=[-1, 2],
    aligned=BOTH,
)
case(
    "matrix_nms",
    [CORNERS, SCORES],
    lambda boxes, scores, top, **s: ops.matrix_nms(
        boxes, scores, 0.2, 0.3, *top, background_label=top[0] // 4 - 1, normalized=top[0] < 0, return_index=True, **s
    ),
    top=[(-1, -1), (4, 6)],
    use_gaussian=BOTH,
)


def multiclass_nms3(
    boxes, scores, counts=None, score_threshold=0.2, top=(-1, -1), normalized=True, background_label=-1
):
    settings = {"score_threshold": score_threshold, "nms_top_k": top[0], "keep_top_k": top[1], "nms_threshold": 0.3}
    settings |= {"normalized": normalized, "nms_eta": 1.0, "background_label": background_label}
    if not IS_LEGACY:
        return paddle._C_ops.multiclass_nms3(boxes, scores, counts, *settings.values())
    helper = paddle.base.layer_helper.LayerHelper("nms")
    types = {"Out": "float32", "Index": "int32", "NmsRoisNum": "int32"}
    made = {slot: helper.create_variable_for_type_inference(dtype) for slot, dtype in types.items()}
    helper.append_op(
        type="multiclass_nms3",
        inputs={"BBoxes": boxes, "Scores": scores, "RoisNum": [] if counts is None else counts},
        outputs=made,
        attrs=settings,
    )
    return list(made.values())


case(
    "nms3",
    [CORNERS, SCORES],
    multiclass_nms3,
    top=[(-1, -1), (4, -1), (50, 5)],
    normalized=BOTH,
    background_label=[-1, 1],
)
case("nms3", [CORNERS, SCORES], multiclass_nms3, score_threshold=[0.96, 2.0])
REGIONS = [given(CORNERS.array.reshape(8, 3, 4), "float32"), floats(8, 3, low=0, high=1), given([5, 3], "int32")]
case("nms3 among regions", REGIONS, multiclass_nms3, top=[(-1, -1), (3, 4)], background_label=[-1, 1], normalized=BOTH)
case(
    "generate_proposals",
    [floats(-2, 2, 2, 3), floats(-2, 8, 2, 3, seed=1), given([[30, 40], [35, 25]], "float32")],
    lambda scores, deltas, sizes, top, **s: ops.generate_proposals(
        scores,
        deltas,
        sizes,
        constant(CORNERS.array[0]),
        weight(12, 4, low=0.1, high=0.3),
        *top,
        return_rois_num=True,
        **s,
    ),
    top=[(100, 100), (8, 3)],
    min_size=[0.0, 12.0],
    pixel_offset=BOTH,
)
case(
    "distribute_fpn_proposals",
    [given(CORNERS.array[0], "float32"), given([5, 7], "int32")],
    lambda regions, counts, **s: ops.distribute_fpn_proposals(regions, 2, 4, 3, 12, rois_num=counts, **s),
    pixel_offset=BOTH,
)
case("print", [X], lambda x: paddle.static.Print(x * 2) * 2)


# Quantisation
def quantised(x, axis, bits, rounding=0, observes=False, stored=False):
    scale, zero = (constant(v if axis == 1 else v[:1]) for v in ([2.0, 3.0, 1.5], [0, 0, 0]))
    x = constant(np.arange(-12, 12).reshape(2, 3, 4) * 5) if stored else x
    # In Paddle 3.3, dequantize_linear quantises once more.
    for kind in ("quantize_linear", "dequantize_linear")[stored : 1 + IS_LEGACY]:
        if IS_LEGACY:
            settings = {"quant_axis": axis, "bit_length": bits, "round_type": rounding, "only_observer": observes}
            x = raw(kind, {"X": x, "Scale": scale, "ZeroPoint": zero}, "Y", **settings)
        else:
            limits = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
            x = getattr(paddle._C_ops, kind)(
                x, scale, zero, constant([0]), constant([0]), axis, bits, *limits, rounding, True, observes
            )[0]
    return x


case("quantize_linear", [X], quantised, axis=[-1, 1], bits=[8, 4], rounding=[0, 1])
case("quantize_linear", [X], quantised, axis=[-1], bits=[8], observes=[True])
if IS_LEGACY:
    case("dequantize_linear", [X], lambda x, **s: x + quantised(x, **s), axis=[-1, 1], bits=[8], stored=[True])
