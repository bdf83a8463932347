"""Device code that runs a recurrence over chunks of 16 tokens. It knows no recurrence by name.

`rule` says what a recurrence supplies. `plan` shares the tokens out, `summary` and `chain` find the states at which the
shares start, and `sweep` takes each block through its own. `kernel` launches them. The other modules are their parts.

All the kernels share one notation:

    S           a head's state, `[V, K]`; in a chunk's equations, the state before the chunk
    g_t         token t's log-decay, one number a channel of K
    G(j, t)     the decay from after token j to after token t, `exp(g_{j+1} + ... + g_t)`
                in a chunk, tokens count from 0, so G(-1, t) is the decay from its start
    x . y       an inner product; `x * y`, or `G x`, multiplies channel by channel
    dX          the gradient of the loss with respect to X
"""
