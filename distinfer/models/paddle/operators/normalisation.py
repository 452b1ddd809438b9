"""Normalisation over the batch, a layer, groups or an instance."""

from onnx_ir import Value

from distinfer.models.paddle.lowering import Op, Results, lowering
from distinfer.models.paddle.writer import Writer


def _factor_and_offset(g: Writer, op: Op, x: Value) -> list[Value]:
    """One of each for every channel, also where the operator has none."""
    return [
        g.cast(op.optional(slot) or g.expand(neutral, g.size(x, 1)), g.dtype(x))
        for slot, neutral in (("Scale", 1), ("Bias", 0))
    ]


@lowering("batch_norm sync_batch_norm", "X Mean Variance Scale Bias -> Y", inert="momentum MomentumTensor")
def batch_norm(g: Writer, op: Op) -> Value:
    channels_last = op.channels_last() and g.rank(op.input()) > 2
    x, moments = g.channels_first(op.input(), channels_last), [op.input("Mean"), op.input("Variance")]
    is_learning = op.flag("trainable_statistics") | (not op.flag("is_test", True))
    if not op.flag("use_global_stats") and is_learning:
        others = (0, *range(2, g.rank(x)))
        spread = g("Sub", x, g.reduce("ReduceMean", x, *others, keep=True))
        moments = [g.reduce("ReduceMean", value, *others) for value in (x, g("Mul", spread, spread))]
    moments = [g.cast(moment, g.dtype(x)) for moment in moments]
    result = g("BatchNormalization", x, *_factor_and_offset(g, op, x), *moments, epsilon=op.real("epsilon", 1e-5))
    return g.channels_back(result, channels_last)


@lowering("layer_norm", "X Scale Bias -> Y")
def layer_norm(g: Writer, op: Op) -> Value:
    x = op.input()
    axis = g.axis(x, op.integer("begin_norm_axis", 1))
    shape = g.shape(x, axis)
    weights = [
        g.cast(weight if axis == g.rank(x) - 1 else g.reshape(weight, shape), g.dtype(x))
        for weight in (op.optional("Scale") or g.expand(1.0, shape), *op.inputs("Bias"))
    ]
    return g("LayerNormalization", x, *weights, axis=axis - g.rank(x), epsilon=op.real("epsilon", 1e-5))


@lowering("instance_norm", "X Scale Bias -> Y")
def instance_norm(g: Writer, op: Op) -> Value:
    x = op.input()
    return g("InstanceNormalization", x, *_factor_and_offset(g, op, x), epsilon=op.real("epsilon", 1e-5))


@lowering("group_norm", "X Scale Bias -> Y")
def group_norm(g: Writer, op: Op) -> Value:
    x, groups = g.channels_first(op.input(), op.channels_last()), op.integer("groups")
    neutral = (g.expand(g.constant(number, g.dtype(x)), groups) for number in (1, 0))
    grouped = g("InstanceNormalization", g.reshape(x, 0, groups, -1), *neutral, epsilon=op.real("epsilon", 1e-5))
    weights = (g.per_channel(weight, x) for weight in _factor_and_offset(g, op, x))
    return g.channels_back(g.affine(g.reshape(grouped, g.shape(x)), *weights), op.channels_last())


@lowering("affine_channel", "X Scale Bias -> Out")
def affine_channel(g: Writer, op: Op) -> Value:
    x, weights = op.input(), [op.input("Scale"), op.input("Bias")]
    return g.affine(x, *(weights if op.channels_last() else [g.per_channel(weight, x) for weight in weights]))


@lowering("lrn")
def local_response_norm(g: Writer, op: Op) -> Value:
    """ONNX divides alpha by the window's size, and Paddle does not."""
    x, size = g.channels_first(op.input(), op.channels_last()), op.integer("n", 5)
    numbers = {"alpha": op.real("alpha", 1e-4) * size, "beta": op.real("beta", 0.75), "bias": op.real("k", 2)}
    return g.channels_back(g("LRN", x, size=size, **numbers), op.channels_last())


@lowering("norm", "X -> Out Norm")
def l2_normalise(g: Writer, op: Op) -> Results:
    squares = g.reduce("ReduceSumSquare", op.input(), op.integer("axis"), keep=True)
    length = g("Sqrt", g("Add", squares, op.real("epsilon", 1e-10)))
    return g("Div", op.input(), length), length
