"""The keys that say how a model runs. A job and a predictor share them."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ByteSize, Discriminator, Field, Tag, model_validator

from distinfer.errors import suggest
from distinfer.job.section import AsList, Count, Location, Names, NoFlag, Positive, PythonName, Section, one_of, problem

FP32_TOLERANCE = 0.001
LOW_PRECISION_TOLERANCE = 0.02
BACKEND_ENTRY_POINTS = "distinfer.backends"
# The device that each implies.
BACKENDS = {"auto": None, "tensorrt": "gpu", "native": None, "onnxruntime": "cpu", "openvino": "cpu"}
# The passes that a model runs without, each with the lowest level at which it runs.
OPTIONAL_PASSES = {
    **dict.fromkeys(("simplify", "fold scales"), 1),
    **dict.fromkeys(("drop idle casts", "fuse gelu", "fuse layer norm", "fuse attention", "fuse row lengths"), 2),
    **dict.fromkeys(("fuse linear", "merge linears", "fuse conv", "fuse sum and norm", "fuse pooling"), 2),
    "fuse pointwise": 2,
}
Sizes = tuple[Annotated[int, Field(ge=0), NoFlag], ...]


class Partitioning(Section):
    min_nodes: Count = 3
    exclude_ops: Names = ()
    exclude_tensors: Names = ()


class LowPrecision(Section):
    allow: Names = ()
    deny: Names = ()
    io: bool = False

    @model_validator(mode="after")
    def _no_operator_in_both(self) -> Self:
        if both := sorted(set(self.allow) & set(self.deny)):
            raise problem(f"'{both[0]}' is in 'allow' too", "deny")
        return self


class TensorRT(Section):
    workspace: ByteSize | None = None
    optimization_level: Annotated[int, Field(ge=0, le=5)] = 3
    tf32: bool = False
    inspect: bool = False


def _with_options(given: Any) -> Any:
    providers: dict[Any, Any] = {}
    for entry in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(entry, str | dict):
            raise problem("expected a provider's name, or a mapping from it to its options")
        providers |= entry if isinstance(entry, dict) else {entry: {}}
    return providers


class OnnxRuntimeOptions(Section):
    providers: Annotated[dict[str, dict[str, str]], BeforeValidator(_with_options)] = Field(default_factory=dict)
    libraries: Annotated[tuple[Location, ...], AsList] = ()
    disable: Names = ()
    branches: bool | None = None


class Passes(Section):
    level: Annotated[int, Field(ge=0, le=2), NoFlag] = 2
    drop: Annotated[tuple[Annotated[str, one_of(*OPTIONAL_PASSES)], ...], AsList] = ()
    add: Annotated[tuple[PythonName, ...], AsList] = ()
    dump: Location | None = None

    def runs(self, name: str) -> bool:
        return name not in self.drop and self.level >= OPTIONAL_PASSES.get(name, 0)


class ShapeRange(Section):
    min: Sizes
    opt: Sizes | None = None
    max: Sizes

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        corners = (self.min, self.opt or self.max, self.max)
        if len(set(map(len, corners))) > 1 or any(list(sizes) != sorted(sizes) for sizes in zip(*corners, strict=True)):
            raise problem("expected min <= opt <= max, all of one length")
        return self


def _known_backend(name: Any) -> Any:
    if not isinstance(name, str) or name not in BACKENDS:
        from importlib.metadata import entry_points

        known = [*BACKENDS, *entry_points(group=BACKEND_ENTRY_POINTS).names]
        if name not in known:
            raise problem(f"unknown value '{name}'; {suggest(str(name), known)}")
    return name


Shapes = Annotated[
    Annotated[Location, Tag("<file>")] | Annotated[dict[str, ShapeRange], Tag("<ranges>")],
    Discriminator(lambda given: "<ranges>" if isinstance(given, dict) else "<file>"),
]


class Settings(Section):
    precision: Annotated[str, one_of("fp32", "fp16", "bf16", "int8", "fp8", "auto")] = "fp32"
    low_precision: LowPrecision = Field(default_factory=LowPrecision)
    tolerance: Positive | None = None
    device: Annotated[str, one_of("auto", "cpu", "gpu")] = "auto"
    backend: Annotated[str, BeforeValidator(_known_backend)] = "auto"
    threads: Count | None = None
    passes: Passes = Field(default_factory=Passes)
    shapes: Shapes | None = None
    operators: dict[str, PythonName] = Field(default_factory=dict)
    partition: Partitioning = Field(default_factory=Partitioning)
    tensorrt: TensorRT = Field(default_factory=TensorRT)
    onnxruntime: OnnxRuntimeOptions = Field(default_factory=OnnxRuntimeOptions)

    @model_validator(mode="after")
    def _backend_suits_device(self) -> Self:
        if self.onnxruntime.providers and (self.backend not in ("auto", "onnxruntime") or self.device == "gpu"):
            raise problem("providers choose their own device; leave 'backend' and 'device' out", "onnxruntime")
        if self.device not in ("auto", self.wanted_device):
            raise problem(f"'{self.backend}' does not run on 'device: {self.device}'", "backend")
        return self

    @property
    def wanted_device(self) -> str:
        """`device`, or the one that a named backend implies. Those of other packages take arrays on the host."""
        return "cpu" if self.onnxruntime.providers else BACKENDS.get(self.backend, "cpu") or self.device
