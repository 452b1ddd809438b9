"""TensorRT's runtime, with ONNX Runtime as each engine. Its parser and builder stay real."""

import json
import types

import numpy as np
import onnx

from tests.support import reference
from tests.support.stand_in.nccl import memory_at


class _Engine:
    is_data_dependent = False

    def __init__(self, trt, graph, profiles, shape_tensors):
        self.trt, self.profiles, self.shape_tensors = trt, profiles, shape_tensors
        self.session = reference.session(graph)
        model = onnx.load(graph, load_external_data=False)
        ends = [*model.graph.input, *model.graph.output]
        self.dtypes = {v.name: onnx.helper.tensor_dtype_to_np_dtype(v.type.tensor_type.elem_type) for v in ends}

    def get_tensor_location(self, name):
        return self.trt.TensorLocation.HOST if name in self.shape_tensors else self.trt.TensorLocation.DEVICE

    def get_tensor_dtype(self, name):
        kinds = (getattr(self.trt, kind) for kind in ("float32", "float16", "int32", "int64", "uint8", "bool"))
        return next(kind for kind in kinds if self.trt.nptype(kind) == self.dtypes[name])

    def create_engine_inspector(self):
        layers = json.dumps({"Layers": [output.name for output in self.session.get_outputs()]})
        return types.SimpleNamespace(get_engine_information=lambda form: layers)

    def create_runtime_config(self):
        return object()

    def create_execution_context(self, config=None):
        return _Context(self)


class _Context:
    def __init__(self, engine):
        self.engine, self.profile, self.shapes, self.addresses, self.results = engine, 0, {}, {}, None

    def set_optimization_profile_async(self, profile, stream):
        self.profile, self.shapes = profile, {}
        return profile < len(self.engine.profiles)

    def set_input_shape(self, name, shape):
        known = self.engine.profiles[self.profile][name].shape
        self.shapes[name], self.results = shape, None
        return bool(np.all(np.less_equal(known.low, shape)) and np.all(np.less_equal(shape, known.high)))

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address != 0

    def set_output_allocator(self, name, allocator):
        self.allocator = allocator
        return True

    def _run(self):
        if self.results is None:
            inputs = {n: memory_at(self.addresses[n], shape, self.engine.dtypes[n]) for n, shape in self.shapes.items()}
            names = [output.name for output in self.engine.session.get_outputs()]
            self.results = dict(zip(names, self.engine.session.run(names, inputs), strict=True))
        return self.results

    def get_tensor_shape(self, name):
        shape = self._run()[name].shape
        return (*shape[:-1], -1) if self.engine.is_data_dependent else shape

    def execute_async_v3(self, stream):
        if hasattr(self, "profiler"):
            self.profiler.report_layer_time("everything", 1.0)
        for name, result in self._run().items():
            if self.engine.is_data_dependent:
                self.addresses[name] = self.allocator.reallocate_output_async(name, 0, result.nbytes + 64, 256, stream)
                self.allocator.notify_shape(name, result.shape)
            memory_at(self.addresses[name], result.shape, result.dtype)[...] = result
        return True


def install(monkeypatch):
    from distinfer.backends.tensorrt import builder, engine, library

    monkeypatch.setattr(builder, "target_this_gpu", lambda config: None)
    built, build = {}, builder.EngineBuilder._build

    def build_and_remember(self, graph, profiles, folder):
        build(self, graph, profiles, folder)
        (network := builder.Network()).parse(graph, profiles)
        inputs = map(network.definition.get_input, range(network.definition.num_inputs))
        shape_tensors = {tensor.name for tensor in inputs if tensor.is_shape_tensor}
        built[(folder / builder.ENGINE_FILE).read_bytes()] = (library.trt, graph, profiles, shape_tensors)

    monkeypatch.setattr(builder.EngineBuilder, "_build", build_and_remember)
    runtime = types.SimpleNamespace(deserialize_cuda_engine=lambda serialized: _Engine(*built[serialized]))
    monkeypatch.setattr(engine, "runtime", lambda: runtime)
    return runtime
