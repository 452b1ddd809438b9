"""Our own backend: operators written once for NumPy and CuPy, on a GPU with cuBLASLt, cuDNN and fused kernels."""
