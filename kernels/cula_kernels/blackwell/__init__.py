"""GEMM kernels for SM100 and SM120. They are compiled and simulated, and have not run on Blackwell."""
