"""GEMM kernels for SM100 and SM120. For Blackwell they are compiled, not run."""
