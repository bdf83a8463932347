"""Ways into other libraries: `fla`, which is public as `cula_kernels.fla`, and the plugins for `vllm` and `sglang`."""
