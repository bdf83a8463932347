"""Device code that runs a recurrence token by token, with its state in registers. It knows no recurrence by name.

`share` deals a state out among threads, and `transit` brings it to them. `step` is one token on a share, and holds
`TokenRule`, which is what a recurrence supplies. `variant` says what a kernel is compiled for, `pool` how it reaches a
pool of states, and `bounds` how it finds a packed sequence. `journal` keeps a slot's latest updates beside its
state, `entries` applies them with the products of `answers`, and `journalled` is one token on such a slot.
`lookahead` prefetches for later blocks. `layer` has the convolution and the norm.
The kernels are in `decode`, `fused`, `sequence` and `flush`.
"""
