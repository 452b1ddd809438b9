"""One way to run a model."""

from dataclasses import dataclass, field

from distinfer.job.settings import TensorRT
from distinfer.program.lowering import Ranges
from distinfer.program.plan import LAST_RESORT

_TITLES = {
    "tensorrt": "TensorRT",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "providers": "ONNX Runtime's named providers",
    "native": "the native backend",
}


@dataclass(frozen=True)
class Variant:
    backend: str = LAST_RESORT  # the first to be asked
    on_gpu: bool = False
    precision: str = "fp32"
    tensorrt: TensorRT = field(default_factory=TensorRT)
    careful: bool = False  # tensors that the sample shows to be sensitive stay in fp32
    excluded_nodes: tuple[str, ...] = ()  # that an earlier build has blamed
    ranges: Ranges | None = None  # the calibration, where an earlier run has settled it

    def __str__(self) -> str:
        extras = " with TF32" * (self.backend == "tensorrt" and self.tensorrt.tf32)
        extras += " with its sensitive tensors in fp32" * self.careful
        return f"{self.precision} on {_TITLES.get(self.backend, self.backend)}{extras}"
