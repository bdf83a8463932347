"""Gated DeltaNet: KDA with one log-decay `g_t` for all of a head's channels. In the notation of `chunked`:

    S'  = exp(g_t) S
    S  <- S' + beta_t (v_t - S' k_t) k_t^T
    o_t = scale * S q_t

It builds on `kda`, whose `Gate` it uses with one entry a token. `api` has the torch functions, and the
other modules are device code.
"""
