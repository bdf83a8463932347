"""GEMM kernels for SM100 and SM120. On Blackwell they are compiled, not run."""
