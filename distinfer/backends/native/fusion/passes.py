"""From a plain partition to its native form."""

from functools import partial

from distinfer.analysis.alarms import watch_indices
from distinfer.analysis.precision import half_passes
from distinfer.analysis.quantise import Scheme, quantise_passes
from distinfer.backends.native.fusion.attention import fuse_attention, use_lengths
from distinfer.backends.native.fusion.conv import fuse_conv
from distinfer.backends.native.fusion.linear import fuse_linear, fuse_pooling, merge_linears
from distinfer.backends.native.fusion.norm import fuse_norm
from distinfer.backends.native.fusion.pointwise import fuse_pointwise
from distinfer.backends.native.fusion.spelt_out import drop_idle_casts, fuse_gelu, fuse_layer_norm
from distinfer.program.lowering import Lowering
from distinfer.program.support import Pass

_SCHEME = Scheme(("MatMul", "Gemm"), any_opset=True)


def native_passes(lowering: Lowering, on_gpu: bool) -> dict[str, Pass]:
    return {
        **quantise_passes(lowering, _SCHEME),
        "drop idle casts": drop_idle_casts,
        "fuse gelu": fuse_gelu,
        "fuse layer norm": fuse_layer_norm,
        "fuse attention": fuse_attention,
        "fuse row lengths": partial(use_lengths, lowering=lowering),
        **({"watch indices": partial(watch_indices, lowering=lowering)} if on_gpu else {}),
        "fuse linear": fuse_linear,
        "merge linears": merge_linears,
        "fuse conv": fuse_conv,
        "fuse sum and norm": fuse_norm,
        "fuse pooling": fuse_pooling,
        **half_passes(lowering, around_quantised=on_gpu),
        "fuse pointwise": fuse_pointwise,
    }
