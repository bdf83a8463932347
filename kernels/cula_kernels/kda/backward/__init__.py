"""KDA's backward pass. It starts from the forward's inputs alone.

Take q and k as normalised, and write for each token

    a = scale * q,    w = beta * k,    r = v - S' k,    S = S' + r w^T,    o = S a

where S' is the decayed `[V, K]` state before the token. With D for the gradient of S and `x = D k`, dv is
`beta * x`, dbeta is `x . r`, and D flows back as `D' = D - x w^T`, after it has taken in `do a^T`.

`sweeps` runs the two recurrences side by side, since neither needs the other. They leave every token's r and x, and
checkpoints of S and D. Given those, no channel of the state depends on another, and `gradients` works out the rest
for all spans of tokens at once.
"""
