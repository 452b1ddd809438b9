"""The attributes that exporters add to any operator, and that change no result."""

import re
from typing import Any

_NOTES = {
    # Where the operator came from, and what training does with it.
    *("op_role", "op_role_var", "op_namescope", "op_callstack", "op_device", "struct_name", "origin_id", "name"),
    *("stop_gradient", "persistable", "trainable", "is_test", "is_distributed", "chunk_id", "inplace", "use_addto"),
    # Which device, library or stream computes it.
    *("place", "place_type", "force_cpu", "use_cudnn", "use_mkldnn", "use_onednn", "use_quantizer", "use_xpu"),
    *("mkldnn_data_type", "onednn_data_type", "force_fp32_output", "exhaustive_search", "workspace_size_MB"),
    *("use_calc_stream", "use_model_parallel", "x_data_format", "y_data_format", "skip_eager_deletion_vars"),
    # What a quantiser measured or decided. Its effect is in operators of their own.
    *("with_quant_attr", "skip_quant", "quantization_type", "bit_length", "weight_bits", "activation_bits"),
    "out_threshold",
}
_MEASURED_RANGE = re.compile(r"[A-Z][A-Za-z]*\d+_threshold|@.*@")
# Paddle's own optimiser sets these when it fuses operators. Each has no effect at this value.
_UNFUSED = {
    **dict.fromkeys(("fuse_relu", "fuse_with_relu", "fuse_brelu", "fuse_relu_before_depthwise_conv"), False),
    **dict.fromkeys(("fuse_residual_connection", "fuse_eltwise", "padding_weights", "enable_int8"), False),
    **dict.fromkeys(("fuse_activation", "act", "activation_type"), ""),
    **dict.fromkeys(("fuse_alpha", "fuse_beta", "fuse_scale"), 0.0),
    **dict.fromkeys(("scale_in", "scale_in_eltwise", "scale_out", "scale_x", "scale_y", "scale_weights"), 1.0),
    **{f"fused_{step}_{slot}": [] for step in ("reshape", "transpose") for slot in ("x", "y", "out")},
    "fuse_brelu_threshold": 6.0,
    "fused_output_scale": 1.0,
    "head_number": 1,
    "data_format": "AnyLayout",
}


def has_no_effect(name: str, value: Any) -> bool:
    if name.lower() in _UNFUSED:
        return value in (neutral := _UNFUSED[name.lower()], [neutral])
    return name in _NOTES or bool(_MEASURED_RANGE.fullmatch(name))
