"""Kimi Delta Attention. With `g_t` one log-decay a channel, and in the notation of `chunked`:

    S'  = S Diag(exp(g_t))
    S  <- S' + beta_t (v_t - S' k_t) k_t^T
    o_t = scale * S q_t

`api` has the torch functions. `gate`, `decode`, `prefill` and `backward` are device code.
"""
