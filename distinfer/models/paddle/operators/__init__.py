"""The table of lowerings, which the legacy and the PIR form share."""

from distinfer.models.paddle.lowering import lowerings_among
from distinfer.models.paddle.operators import (
    activations,
    arithmetic,
    arrays,
    boxes,
    collectives,
    control_flow,
    convolution,
    creation,
    indexing,
    linear,
    lod,
    normalisation,
    pooling,
    proposals,
    quantisation,
    recurrent,
    reductions,
    resampling,
    shapes,
    slicing,
    suppression,
    tagging,
)

_FAMILIES = (
    *(activations, arithmetic, arrays, boxes, collectives, control_flow, convolution, creation, indexing, linear),
    *(lod, normalisation, pooling, proposals, quantisation, recurrent, reductions, resampling, shapes, slicing),
    *(suppression, tagging),
)
LOWERINGS = lowerings_among(thing for family in _FAMILIES for thing in vars(family).values())
