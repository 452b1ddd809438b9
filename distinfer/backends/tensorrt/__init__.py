"""TensorRT 10.12+, TensorRT 11 and TensorRT-RTX, through one code path."""
