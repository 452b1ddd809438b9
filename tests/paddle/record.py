"""Exports each case with real Paddle, runs it with paddle.inference, and stores program, inputs and outputs."""

import io
import re
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle import inference, static

from tests.paddle import cases, control_flow_cases, legacy_cases  # noqa: F401
from tests.paddle.declaring import CASES, IS_LEGACY


class WithParameter(paddle.nn.Layer):
    """Paddle neither saves nor loads a model that has no parameter."""

    def __init__(self, build):
        super().__init__()
        self.build, self.spare = build, self.create_parameter([1], is_bias=True)

    def forward(self, *inputs):
        return [*paddle.utils.flatten(self.build(*inputs)), self.spare + 1]


class Traced(WithParameter):
    def forward(self, x0, x1):
        return [*paddle.utils.flatten([self.build(x0, x1)]), self.spare + 1]


def export(case, prefix):
    named = {f"x{number}": x for number, x in enumerate(case.inputs)}
    if case.traced:
        paddle.disable_static()
        specs = [static.InputSpec(x.declared, x.array.dtype, name) for name, x in named.items()]
        (layer := Traced(case.build)).eval()
        paddle.jit.save(paddle.jit.to_static(layer, specs, full_graph=True), prefix)
        return named
    paddle.enable_static()
    with paddle.utils.unique_name.guard(), static.program_guard(static.Program(), start := static.Program()):
        fed = [static.data(name, x.declared, x.array.dtype.name, int(bool(x.lod))) for name, x in named.items()]
        results, executor = WithParameter(case.build)(*fed), static.Executor(paddle.CPUPlace())
        executor.run(start)
        static.save_inference_model(prefix, fed, results, executor, clip_extra=False)
    return named


def without_paths(program):
    if not IS_LEGACY:
        return program
    message = paddle.base.proto.framework_pb2.ProgramDesc.FromString(program)
    for attribute in (a for block in message.blocks for operation in block.ops for a in operation.attrs):
        if attribute.name == "op_callstack":
            attribute.ClearField("strings")
    return message.SerializeToString()


def record(case, folder):
    paddle.seed(1)
    named = export(case, f"{folder}/m")
    program, parameters = Path(folder, "m.pdmodel" if IS_LEGACY else "m.json"), Path(folder, "m.pdiparams")
    config = inference.Config(str(program), str(parameters))
    for switch_off in (config.disable_gpu, config.disable_mkldnn, config.disable_glog_info):
        switch_off()
    config.switch_ir_optim(False)
    for name in ("delete_quant_dequant_linear_op_pass", "delete_weight_dequant_linear_op_pass"):  # which run even so
        config.delete_pass(name)
    predictor, arrays = inference.create_predictor(config), {}
    for name, x in named.items():
        (handle := predictor.get_input_handle(name)).copy_from_cpu(x.array)
        arrays[f"in/{name}"] = x.array
        if x.lod:
            handle.set_lod([x.lod])
            arrays[f"in/{name}.lod"] = np.array(x.lod)
    predictor.run()
    for name in predictor.get_output_names():
        arrays[f"out/{name}"] = (handle := predictor.get_output_handle(name)).copy_to_cpu()
        if handle.lod():
            arrays[f"out/{name}.lod"] = np.array(handle.lod()[0])
    np.savez(stored := io.BytesIO(), **arrays)
    return {"program": without_paths(program.read_bytes()), "params": parameters.read_bytes(), "npz": stored.getvalue()}


def main(only=""):
    """`only` is a pattern of the cases to remake. The others stay as they are."""
    path, files, failed = Path(__file__).with_name(f"paddle-{paddle.version.major}.tar.xz"), {}, 0
    if only:
        with tarfile.open(path) as archive:
            files = {member.name: archive.extractfile(member).read() for member in archive}
    for name in filter(re.compile(only).search, CASES):
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            try:
                files |= {f"{name}/{kind}": data for kind, data in record(CASES[name], folder).items()}
            except Exception as error:
                print(f"failed: {name}: {' '.join(str(error).split())[-300:]}")
                failed += 1
    with tarfile.open(path, "w:xz") as archive:
        for name in sorted(name for name in files if name.rpartition("/")[0] in CASES):
            (member := tarfile.TarInfo(name)).size = len(files[name])
            archive.addfile(member, io.BytesIO(files[name]))
    return failed


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
