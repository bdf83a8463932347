"""Gated DeltaNet's backward pass, in the notation of `chunked` and `gdn.prefill`.

The sweeps leave every token's r and dv, and for each span of 64 tokens the state S before it and the gradient dS of the
state after it. In a span no state has to be carried, so `gradients` is nothing but products. Count tokens from the
span's start, and take q and k as they were given. A pair of tokens exchanges

    p_tj = m_t (do_t . r_j) G(j, t) n_j  for j <= t,    c_tj = -n_t (dv_t . r_j) G(j, t) n_j  for j < t     (1)

and each token gets three vectors from the span's ends:

    query_t = m_t G(-1, t) S^T do_t,    recall_t = -n_t G(-1, t) S^T dv_t,    write_j = n_j G(j, 63) dS^T r_j   (2)

With the norms held fixed:

    dq_t = query_t + sum_j p_tj beta_j k_j                                                                  (3)
    dk_t = recall_t + sum_j c_tj beta_j k_j + beta_t (write_t + sum_u p_ut q_u + c_ut k_u)                  (4)

Value heads that share q and k add up their (2), and their p and c, before the sums of (3) and (4) are taken once.
The gradients of beta and of the log-decay come from the numbers `y_tj = p_tj (q_t . k_j) + c_tj (k_t . k_j)`:

    dbeta_j = k_j . write_j + sum_t y_tj                                                                    (5)
    dg_i = G(-1, 63) (S . dS) + sum_{t>=i} q_t . query_t + k_t . recall_t                                   (6)
         + sum_{j<i} beta_j k_j . write_j + sum_{j<i<=t} beta_j y_tj

(5) equals `dv_j . r_j / beta_j`, in which nothing cancels however the keys repeat, so that serves unless beta is small.
The last sum is a running one, of each token's column of y less its row. Both are taken in fp32 from the same numbers
and leave out the diagonal, so a steep gate's tiny gradient keeps its digits. Last comes the l2norm, and likewise for q:

    dk_t <- dk_t - n_t^2 (dk_t . k_t) k_t                                                                   (7)

`kernel` launches the two kernels. `scribe` has (5) and (6), and `memory` is what the second kernel works on.
"""
