"""Runs compiled kernels on the CPU, from their PTX. See docs/simulator.md."""
