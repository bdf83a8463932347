"""KDA's backward pass, in the notation of `chunked`. It starts from the forward's inputs alone.

Take q and k as normalised, and write `a_t = scale * q_t` and `w_t = beta_t k_t`. With S'_t for the decayed state before
token t and S_t for the state after it, the forward is

    r_t = v_t - S'_t k_t,    S_t = S'_t + r_t w_t^T,    o_t = S_t a_t                                       (1)

The gradient of the state flows the other way:

    x_t = dS_t k_t,    dS_{t-1} = (dS_t - x_t w_t^T) Diag(exp(g_t)) + do_{t-1} a_{t-1}^T                    (2)
    dv_t = beta_t x_t                                                                                       (3)
    dbeta_t = x_t . r_t                                                                                     (4)

Over a chunk, let S be the state before it, and dS the gradient that later chunks give the state after it:

    S  <- S Diag(G(-1, 15)) + sum_j r_j (G(j, 15) w_j)^T                                                    (5)
    dS <- dS Diag(G(-1, 15)) + sum_t do_t (G(-1, t) a_t)^T - x_t (G(-1, t) w_t)^T                           (6)

`sweeps` runs (5) and (6) side by side, since neither needs the other. They leave every token's r and x, and checkpoints
of S and dS. Within a chunk r and x solve two triangular systems. In those, k is as it was given, and n, m, s, A and P
are as in `kda.prefill`. The unknowns are `y = r / n` and `z = x / n`, which have no factor beta, so that a token with
a beta of 0 still gets its gradient:

    y_t + sum_{j<t} A_tj s_j y_j = v_t / n_t - S G(-1, t) k_t                                               (7)
    z_j + sum_{t>j} s_t A_tj z_t = dS G(j, 15) k_j + sum_{t>=j} P_tj scale m_t do_t                         (8)

Given r, x and the checkpoints, no channel of the state depends on another, and `gradients` works out the rest for all
spans of chunks at once. A pair of tokens j < t exchanges two numbers:

    p_tj = do_t . r_j,    c_tj = x_t . r_j                                                                  (9)

Three vectors then flow to each token, first from the chunk's two ends and then through its pairs:

    query_t  = G(-1, t) S^T do_t  + sum_{j<t} p_tj G(j, t) w_j                                              (10)
    recall_t = G(-1, t) S^T x_t   + sum_{j<t} c_tj G(j, t) w_j                                              (11)
    write_j  = G(j, 15) dS^T r_j  + sum_{t>j} G(j, t) (p_tj a_t - c_tj w_t)                                 (12)

    dq_t = scale * (query_t + p_tt w_t)                                                                     (13)
    dk_t = beta_t (write_t - recall_t + p_tt a_t)                                                           (14)

A log-decay gets the term of everything that decays across its token, and no other, so nothing has to cancel:

    dg_i = G(-1, 15) * (the column sums of S * dS)                                                          (15)
         + sum_{t>=i} G(-1, t) (a_t * S^T do_t - w_t * S^T x_t)  +  sum_{j<i} G(j, 15) w_j * dS^T r_j
         + sum_{j<i<=t} G(j, t) w_j * (p_tj a_t - c_tj w_t)

Outside (4), an r or an x only ever occurs times its token's beta. So the sweeps leave `beta r` and `beta x`, and
`gradients` takes beta as 1. That saves it writing dv. A beta near 0 is kept apart, since (4) would divide by it.

Last come the input transforms. `kda.gate` has the gate's derivatives. With the l2norm, and likewise for q:

    d(k as given)_t = n_t (dk_t - (dk_t . k_t) k_t)                                                         (16)

`kernel` launches the two kernels, and `memory` is what they work on.
"""
