"""Maximising a likelihood, confidence intervals, and the estimators.

    lbfgs, multistart       L-BFGS, from many starting points at once
    mle                     maximum likelihood; `stochastic` for a model with process noise
    gls                     Aitken's two-stage generalised least squares
    icpf/, if2              iterated filtering: ICPF and IF2
    em/                     SMC-EM and MCMC-EM, and Louis' identity
    adam/                   Adam, which also trains learned terms
    curvature               the observed information
    checking/               Wald intervals, the profile likelihood, differential evolution
    parametric_bootstrap    intervals from simulated data sets
    bands                   bands on the true outputs, after a fit

Code calls a local maximum a `peak`, as the table `peaks` does. A *point* is a vector of
unconstrained *coordinates*. A *stack* is many independent fits of one model, computed together.
"""
