"""The parts of a layer around its recurrence: the causal convolution before it, and the gated RMSNorm after.

`definition` says what they compute, for these kernels and for the fused decode step. `convolution` walks the `runs` of
each sequence, `norm` takes a few `rows` a group of lanes, and each has its gradients beside it. `terms` adds up those
of the parameters. `relay` has the forms that run beside the recurrence.
"""
