"""Times a model's runs. As a script it times paddle.inference with oneDNN, in an environment that has only Paddle."""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

SECONDS = 1.0


def inputs_of(shape: list[int]) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def rows_a_second(run: Callable[[np.ndarray], object], shape: list[int]) -> float:
    """From the median run, after some that warm up."""
    x, seconds = inputs_of(shape), []
    while len(seconds) < 8 or sum(seconds[3:]) < SECONDS:
        start = time.perf_counter()
        run(x)
        seconds.append(time.perf_counter() - start)
    return shape[0] / statistics.median(seconds[3:])


def paddle_runner(folder: str, threads: int) -> Callable[[np.ndarray], object]:
    """Set up as PaddleOCR sets it up."""
    from paddle import inference

    config = inference.Config(f"{folder}/inference.pdmodel", f"{folder}/inference.pdiparams")
    config.disable_gpu()
    config.disable_glog_info()
    config.enable_mkldnn()
    config.set_mkldnn_cache_capacity(10)
    config.set_cpu_math_library_num_threads(threads)
    config.delete_pass("self_attention_fuse_pass")  # its kernel ends Paddle 2.6 with an illegal instruction
    predictor = inference.create_predictor(config)
    fed = predictor.get_input_handle(predictor.get_input_names()[0])

    def run(x: np.ndarray) -> object:
        fed.copy_from_cpu(x)
        predictor.run()
        return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]

    return run


if __name__ == "__main__":
    folder, threads, *shape = sys.argv[1:]
    print(rows_a_second(paddle_runner(folder, int(threads)), list(map(int, shape))))
