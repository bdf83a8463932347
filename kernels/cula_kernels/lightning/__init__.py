"""Lightning Attention. With one log-decay g for each head, and in the notation of `chunked`:

    S  <- exp(g) S + v_t k_t^T
    o_t = scale * S q_t

`api` has the torch functions, and the backward pass, which needs no kernel of its own. `gate`, `decode`
and `prefill` are device code.
"""
