"""The operators. Importing a module registers its own."""

from distinfer.backends.native.operators import fused, layers, movement, pointwise, reductions

__all__ = ["fused", "layers", "movement", "pointwise", "reductions"]
