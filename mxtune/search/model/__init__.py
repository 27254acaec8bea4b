"""The model of the timings: a Gaussian process for each case.

`kernels` has the ways in which a time may depend on a setting, and `prior` how large each is likely to be. `fit` learns
those sizes from the launches, by the algebra in `solution`, and `surrogate` predicts.
"""
