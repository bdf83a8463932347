"""Ways into other libraries. Each is public under a short name: `fla` is `cula_kernels.fla`."""
