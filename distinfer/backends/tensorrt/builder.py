"""Parses partitions and builds their engines, each once: they are cached by content."""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from distinfer.backends.base import BackendRefusal
from distinfer.backends.tensorrt.library import LOG, VERSION, new_network, target_this_gpu, trt
from distinfer.cache import Cache, digest
from distinfer.errors import one_line
from distinfer.job.settings import TensorRT
from distinfer.program.plan import GRAPH_FILE, Profile

ENGINE_FILE = "engine"
_FACTS_FILE = "build.json"


class Network:
    """A graph in TensorRT's parser, which owns the weights until the build is over."""

    def __init__(self) -> None:
        LOG.take_errors()
        self.builder = trt.Builder(LOG)
        self.definition = new_network(self.builder)
        self.parser = trt.OnnxParser(self.definition, LOG)

    def parse(self, graph: Path, profiles: Sequence[Profile]) -> dict[str, str]:
        """Returns why nodes were refused, by their names."""
        import onnx  # not needed where the engine is in the cache

        model = onnx.load(graph, load_external_data=False)
        self.node_names = [node.name for node in model.graph.node]
        _declare_sizes(model.graph.input, profiles)
        if self.parser.parse(model.SerializeToString(), str(graph)):
            return {}
        errors = map(self.parser.get_error, range(self.parser.num_errors))
        return {error.node_name(): one_line(error.desc()) for error in errors} or {"": LOG.take_errors()}


class EngineBuilder:
    """`gpu` is this machine's kind of GPU. TensorRT-RTX also builds without one."""

    def __init__(self, cache: Cache, options: TensorRT, gpu: str | None) -> None:
        self._cache, self._options, self._gpu = cache, options, gpu
        self.identity = f"{VERSION} on {gpu}, {options.model_dump_json()}"

    def engine(self, graph: str, profiles: Sequence[Profile]) -> str:
        """The cache entry with the engine for the cache entry `graph`."""
        ranges = [{name: asdict(tensor) for name, tensor in profile.items()} for profile in profiles]
        key = digest("engine", self.identity, graph, ranges)
        if self._cache.get(key) is None:
            self._cache.add(lambda folder: self._build(self._cache.require(graph) / GRAPH_FILE, profiles, folder), key)
        return key

    def build_seconds(self, engine: str) -> float:
        return float(json.loads((self._cache.require(engine) / _FACTS_FILE).read_bytes())["seconds"])

    def _build(self, graph: Path, profiles: Sequence[Profile], folder: Path) -> None:
        started = time.perf_counter()
        network = Network()
        if refusals := network.parse(graph, profiles):
            raise BackendRefusal("; ".join(refusals.values()))
        config = network.builder.create_builder_config()
        config.builder_optimization_level = self._options.optimization_level
        if self._options.workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(self._options.workspace))
        if not self._options.tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        if self._options.inspect:
            config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if self._gpu:
            target_this_gpu(config)
        for profile in profiles:
            config.add_optimization_profile(_optimization_profile(network, profile))
        engine = network.builder.build_serialized_network(network.definition, config)
        if engine is None:
            reason = LOG.take_errors()
            blamed = [name for name in network.node_names if f" {name} " in reason]
            raise BackendRefusal(f"the build failed: {reason}", blamed)
        (folder / ENGINE_FILE).write_bytes(engine)
        (folder / _FACTS_FILE).write_text(json.dumps({"seconds": time.perf_counter() - started}))


def _declare_sizes(inputs: Sequence[Any], profiles: Sequence[Profile]) -> None:
    """TensorRT must know some sizes, such as channels and ranks, which ONNX often cannot infer for inner tensors."""
    free = []
    for value in inputs:
        shapes = [end for p in profiles for end in (p[value.name].shape.low, p[value.name].shape.high)]
        for dimension, sizes in zip(value.type.tensor_type.shape.dim, zip(*shapes, strict=True), strict=True):
            if len(set(sizes)) == 1:
                dimension.dim_value = sizes[0]
            else:
                free.append(dimension)
    # Names tell it which sizes are equal, but a mix of named and unnamed ones can crash the builder.
    if not all(dimension.dim_param for dimension in free):
        for dimension in free:
            dimension.Clear()


def _optimization_profile(network: Network, profile: Profile) -> Any:
    result = network.builder.create_optimization_profile()
    for tensor in map(network.definition.get_input, range(network.definition.num_inputs)):
        shape, values = profile[tensor.name].shape, profile[tensor.name].values
        if tensor.is_shape_tensor:
            if values is None:
                raise BackendRefusal(f"'{tensor.name}' decides a shape, and its values have no known range")
            result.set_shape_input(tensor.name, values.low, values.typical, values.high)
        elif -1 in tuple(tensor.shape):
            result.set_shape(tensor.name, shape.low, shape.typical, shape.high)
    return result
