"""Operators and attributes that only older exporters write. Paddle 2 still runs them."""

import numpy as np
import paddle

from tests.paddle import declaring
from tests.paddle.cases import BOTH, CORNERS, IMAGE, SCORES, SMALL, X, Y
from tests.paddle.declaring import IS_LEGACY, constant, floats, given, ints, raw, weight

LOD = (0, 3, 4, 9)
STEPS, WITH_EMPTY = floats(-9, 3).sequences(*LOD), floats(-9, 3).sequences(0, 3, 3, 9)


def case(*arguments, **grid):
    if IS_LEGACY:
        declaring.case(*arguments, **grid)


def op(kind, inputs, slots="X", outputs="Out", label="", fixed=None, **grid):
    """`inputs` go to `slots` in turn. One that is a function gives a parameter."""

    def build(*fed, **settings):
        rest = iter(fed)
        tensors = [x() if callable(x) else next(rest) for x in inputs]
        return raw(kind, dict(zip(slots.split(), tensors, strict=True)), outputs, **(fixed or {}), **settings)

    case(f"old {kind} {label}", [x for x in inputs if not callable(x)], build, **grid)


def stored(*shape, **settings):
    return lambda: weight(*shape, **settings)


XSHAPE = {"also": "XShape"}
for kind in ("elementwise_add", "elementwise_sub", "elementwise_div"):
    op(kind, [X, floats(3, seed=1)], "X Y", axis=[1])
op("elementwise_sub", [floats(2, seed=1), X], "X Y", label="smaller first", axis=[0])
op("elementwise_mul", [IMAGE, floats(-2, 4)], "X Y", axis=[0])
op("hard_swish", [X], threshold=[6.0], scale=[6.0], offset=[3.0])
op("prelu", [X, stored(1, 3, 4)], "X Alpha", mode=["element"])
op("mish", [X], threshold=[1.0])
op("pow", [X, given([2], "float32")], "X FactorTensor")
op("matmul", [floats(-2, 3, 3), floats(3, 3, seed=1)], "X Y", transpose_X=BOTH, transpose_Y=BOTH, alpha=[0.5])
op("mul", [X, stored(12, 2)], "X Y")
op("mul", [X, stored(2, 2, 3)], "X Y", x_num_col_dims=[2], y_num_col_dims=[2])
op("fc", [X, stored(4, 2), stored(2)], "Input W Bias", in_num_col_dims=[2], activation_type=["", "relu"])
op("lookup_table", [ints(-2, 3, 1, high=4), stored(4, 2)], "Ids W", padding_idx=[-1, 1])
op("pool2d", [IMAGE], pooling_type=["max", "avg"], global_pooling=[True], ksize=[[2, 2]], paddings=[[1, 1]])
op("affine_channel", [floats(-2, 3, 2, 3), stored(3), stored(3, seed=1)], "X Scale Bias", data_layout=["NCHW", "NHWC"])
op("lrn", [IMAGE], fixed={"also": "MidOut"}, n=[3, 5], k=[1.0], alpha=[0.1], beta=[0.6])
op("norm", [X], fixed={"also": "Norm"}, axis=[1, -1], epsilon=[0.1])
op("shuffle_channel", [IMAGE], group=[2])
op("im2sequence", [floats(-2, 2, 4, 5)], kernels=[[4, 1], [2, 2]], strides=[[1, 2]], paddings=[[0, 1, 0, 1]])
for method in ("nearest", "bilinear"):
    for target in ({"out_h": [7], "out_w": [3]}, {"scale": [2.0, 1.7]}):
        op(f"{method}_interp", [SMALL], interp_method=[method], align_corners=BOTH, align_mode=[0, 1], **target)
    op(f"{method}_interp", [SMALL, given([6, 9], "int32")], "X OutSize", interp_method=[method], out_h=[2], out_w=[2])
op("nearest_interp_v2", [SMALL], interp_method=["nearest"], align_corners=[True], out_h=[7], out_w=[9])
op("mean", [X])
op("reduce_sum", [X], dim=[[1]], reduce_all=BOTH, keep_dim=BOTH)
op("cumsum", [X], axis=[1], exclusive=BOTH, reverse=BOTH)
op("top_k", [X], outputs="Out Indices", k=[2])
op("reshape", [X], shape=[[0, -1, 2]])
op("reshape2", [X, given([4, 6], "int32")], "X Shape", fixed=XSHAPE, shape=[[-1, 4]])
op("transpose", [X], axis=[[1, 2, 0]])
op("flatten2", [X], fixed=XSHAPE, axis=[0, 1, 2])
op("expand", [X], expand_times=[[1, 2, 2]])
op("reverse", [X], axis=[[1]])
op("slice", [X], "Input", axes=[[2]], starts=[[-1]], ends=[[0]], decrease_axis=[[2]], infer_flags=[[-1]])
op("strided_slice", [X], "Input", axes=[[2]], starts=[[2]], ends=[[-1]], strides=[[-1]], infer_flags=[[1]])
op("fill_zeros_like", [X])
op(
    "fill_constant_batch_size_like",
    [X],
    "Input",
    shape=[[5, 5]],
    value=[1.5],
    input_dim_idx=[0, 2],
    output_dim_idx=[0, 1],
)
op("fill_constant_batch_size_like", [STEPS], "Input", label="LoD", shape=[[-1, 2]], value=[1.5])
op(
    "deformable_conv_v1",
    [floats(-1, 2, 3, 3), floats(-1, 8, 2, 2, seed=1), stored(2, 2, 2, 2)],
    "Input Offset Filter",
    "Output",
)
op("share_data", [X])
NMS = {"score_threshold": 0.3, "nms_top_k": 8, "keep_top_k": 5, "nms_threshold": 0.4}
op("multiclass_nms", [CORNERS, SCORES], "BBoxes Scores", fixed=NMS, background_label=[0, -1])
op("multiclass_nms2", [CORNERS, SCORES], "BBoxes Scores", fixed=NMS | {"also": "Index"})
BOXES = floats(-3, 4, low=0, high=3).sequences(0, 2, 3)
BOXES.array[:, 2:] += 3
op("roi_align", [IMAGE, BOXES], "X ROIs", pooled_height=[2], pooled_width=[2])

# Quantisation, as PaddleSlim's older format has it
SCALE, STORED = given([2.5], "float32"), {"is_test": True, "also": "OutScale"}
for kind in ("range_abs_max", "moving_average_abs_max", "dequantize_moving_average_abs_max"):
    op(f"fake_quantize_{kind}", [X, SCALE], "X InScale", fixed=STORED, bit_length=[8, 5])
for kind in ("quantize", "quantize_dequantize"):
    op(f"fake_{kind}_abs_max", [X], outputs="Out OutScale")
op("fake_channel_wise_quantize_dequantize_abs_max", [floats(2, 3, 4)], outputs="Out OutScale", quant_axis=[0, 1])
op("fake_dequantize_max_abs", [X, SCALE], "X Scale", max_range=[127.0])
op("moving_average_abs_max_scale", [X], fixed=STORED)
for count, axis in ((1, 1), (2, 0)):
    case(
        f"old fake_channel_wise_dequantize_max_abs,scales={count}",
        [X],
        lambda x, count=count, axis=axis: raw(
            "fake_channel_wise_dequantize_max_abs",
            {"X": x, "Scales": [constant([1, 2, 3]), constant([4])][:count]},
            quant_bits=[8, 4][:count],
            quant_axis=axis,
        ),
    )

# LoD
POOLS = ["AVERAGE", "SUM", "SQRT", "MAX", "FIRST", "LAST"]
op("sequence_pool", [WITH_EMPTY], fixed={"also": "MaxIndex", "is_test": True}, pooltype=POOLS, pad_value=[0.5])
op("sequence_softmax", [floats(-9, 1).sequences(*LOD)])
op("sequence_reverse", [WITH_EMPTY], outputs="Y")
op("sequence_conv", [STEPS, stored(9, 2)], "X Filter", contextLength=[3], contextStart=[-2, -1, 0, 1])
op("sequence_pad", [STEPS, lambda: constant([7])], "X PadValue", "Out Length", padded_length=[-1, 6])
op("sequence_unpad", [floats(2, 3, 4), given([1, 3])], "X Length")
op("sequence_expand", [floats(-3, 2), STEPS], "X Y")
op("sequence_expand_as", [floats(-3, 2), STEPS], "X Y")
op("lod_reset", [STEPS], target_lod=[[0, 5, 9]])
op("lod_reset", [floats(-9, 2), STEPS], "X Y")
GRU = {"also": "BatchGate BatchResetHiddenPrev BatchHidden", "is_test": True}
GRU_INPUTS = [floats(-9, 6).sequences(*LOD), stored(2, 6), stored(1, 6)]
op("gru", GRU_INPUTS, "Input Weight Bias", "Hidden", fixed=GRU, is_reverse=BOTH, origin_mode=BOTH)
op("gru", [*GRU_INPUTS, floats(-3, 2)], "Input Weight Bias H0", "Hidden", fixed=GRU, activation=["relu"])
LSTM = {"also": "Cell BatchGate BatchCellPreAct"}
for peepholes in BOTH:
    LSTM_INPUTS = [floats(-9, 8).sequences(*LOD), stored(2, 8), stored(1, 14 if peepholes else 8)]
    op("lstm", LSTM_INPUTS, "Input Weight Bias", "Hidden", fixed=LSTM, use_peepholes=[peepholes], is_reverse=BOTH)
STATES = [floats(-3, 2), floats(-3, 2, seed=1)]
op("lstm", LSTM_INPUTS + STATES, "Input Weight Bias H0 C0", "Hidden", fixed=LSTM, candidate_activation=["relu"])
op("lstm", LSTM_INPUTS, "Input Weight Bias", "Hidden", fixed=LSTM, cell_activation=["relu"])
TAGS = {"dtype": "int64"}
op("crf_decoding", [WITH_EMPTY, stored(5, 3)], "Emission Transition", "ViterbiPath", fixed=TAGS)
op("crf_decoding", [Y, stored(6, 4), given([2, 3])], "Emission Transition Length", "ViterbiPath", "padded", TAGS)
LABELS = ints(-9, 1).sequences(*LOD)
op("crf_decoding", [STEPS, stored(5, 3), LABELS], "Emission Transition Label", "ViterbiPath", "labels", TAGS)


def tagger(words):
    """A small model of the kind that LoD is for: a tag for each word, and a summary of each sentence."""
    embedded = raw("lookup_table", {"Ids": words, "W": weight(20, 6)})
    inputs = {"Input": embedded, "Weight": weight(2, 6), "Bias": weight(1, 6)}
    hidden = raw("gru", inputs, "Hidden", is_reverse=True, **GRU)
    scores = raw("mul", {"X": hidden, "Y": constant(np.arange(6).reshape(2, 3) % 4 * 3 - 4)})
    tags = raw("crf_decoding", {"Emission": scores, "Transition": weight(5, 3)}, "ViterbiPath", **TAGS)
    return tags, paddle.static.nn.sequence_pool(hidden, "max", is_test=True)


case("tagger", [ints(-19, 1, high=20).sequences(0, 6, 7, 13, 19)], tagger)
op("c_embedding", [stored(3, 2), ints(-2, 4, high=8)], "W Ids", start_index=[0, 4])
