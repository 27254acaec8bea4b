"""The model of the timings: a Gaussian process for each case, in which most flags do nothing.

For case c, in a launch l of setting x:

    log time = level[c] + costs[c](x) + curves[c](x) + shifts[c](x) + rule[c](x)
               + sum over flags j of (own[c, j](x) + shared[j](x)) + launch[l] + noise[c, l]

`costs` is what the network charges for the case's pieces and DMA reads, `curves` is how it takes to their sizes, and
`shifts` is how other flags change those two. `rule` is whatever else the pieces and reads do to this case. `own` and
`shared` are what flag j does besides, to this case and to all cases alike. `launch` is what befalls a whole launch:
noise, drift, a cold start, other hosts.

Each term but `costs` is normal, with a covariance from `kernels` times a variance. `prior` says how large the variances
are likely to be, and `fit` finds the likeliest, which is quick and chooses most launches. `sparse` weighs the chance
that each term is there at all, which is slower and decides the candidate; among many switches, `switches` does that.
`posterior` predicts from any of them, by the algebra in `solution`. `surrogate` puts them together for the launches in
`timings`.
"""
