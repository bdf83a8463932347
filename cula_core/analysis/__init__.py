"""Compile kernels and look at what came out."""
