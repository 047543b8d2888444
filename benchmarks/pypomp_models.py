"""The models of the races for pypomp, in its vectorised mode. This file never imports plantjax.

Thermal time is given as a covariate, so that pypomp too computes the daily curves only once.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pypomp
from jax.scipy.special import expit, logit, ndtr
from jax.scipy.stats import norm, poisson

from benchmarks import cases


def beet(values: dict[str, float], noise: tuple[float, float], daily=False) -> pypomp.Pomp:
    """`daily` adds blank rows, because `train` needs observations at even intervals."""
    observations, weather = cases.season("beet")
    if daily:
        observations = observations.reindex(range(1, observations.index.max() + 1))
    warmth = weather.get("tmean", (weather["tmin"] + weather["tmax"]) / 2).clip(lower=0)
    covariates = weather[["radiation"]].assign(warmth=warmth, clock=warmth.cumsum() - warmth)

    def curve(clock, median, spread):
        return ndtr(jnp.log(jnp.maximum(clock, 1e-6) / median) / spread)

    def lai(leaf, theta, covars):
        return leaf * (1 - curve(covars["clock"], 3000, 0.4)) / theta["leaf_mass_per_area"]

    @pypomp.vectorized
    def rproc(X_, theta_, key, covars, t, dt):
        first, second = jax.random.normal(key, (2, *X_["leaf"].shape))
        clock, warmth = covars["clock"], covars["warmth"]
        up = jnp.clip((clock + warmth - theta_["emergence"]) / jnp.maximum(warmth, 1e-6), 0, 1)
        light = (
            0.95 * 0.48 * covars["radiation"] * -jnp.expm1(-0.7 * lai(X_["leaf"], theta_, covars))
        )
        made = up * theta_["rue"] * light * jnp.exp(noise[0] * first)
        shift = curve(clock, theta_["allocation_median"], theta_["allocation_spread"])
        share = expit(logit(0.9 + (theta_["leaf_share_end"] - 0.9) * shift) + noise[1] * second)
        return {"leaf": X_["leaf"] + share * made, "root": X_["root"] + (1 - share) * made}

    def dmeas(Y_, X_, theta_, covars, t):
        return _lognormal(Y_, {**X_, "lai": lai(X_["leaf"], theta_, covars)}, cases.ERRORS["beet"])

    def to_est(theta):
        return {
            n: logit((theta[n] - low) / (high - low)) for n, (low, high) in cases.BOUNDS.items()
        }

    def from_est(theta):
        return {n: low + (high - low) * expit(theta[n]) for n, (low, high) in cases.BOUNDS.items()}

    state, transform = {"leaf": 1.0, "root": 0.0}, pypomp.ParTrans(to_est, from_est)
    return _pomp(observations, covariates, values, state, rproc, dmeas, transform)


def grass(values: dict[str, float]) -> pypomp.Pomp:
    observations, weather = cases.season("grass")

    @pypomp.vectorized
    def rproc(X_, theta_, key, covars, t, dt):
        biomass = X_["biomass"]
        gain = (
            theta_["rate"] * biomass * (1 - biomass / theta_["ceiling"]) * covars["radiation"] / 20
        )
        factor = jnp.exp(theta_["growth_sd"] * jax.random.normal(key, biomass.shape))
        return {"biomass": biomass + gain * factor}

    def dmeas(Y_, X_, theta_, covars, t):
        return _lognormal(Y_, X_, cases.ERRORS["grass"])

    return _pomp(observations, weather[["radiation"]], values, {"biomass": 5.0}, rproc, dmeas, None)


def epidemic(reports, values: dict[str, float], first: int) -> pypomp.Pomp:
    """With pypomp's own binomial sampler, which is called once for each draw."""

    @pypomp.vectorized
    def rproc(X_, theta_, key, covars, t, dt):
        keys, binomial = jax.random.split(key, 3), pypomp.random.fast_binomial
        risk = -jnp.expm1(-theta_["spread"] * X_["infectious"] / theta_["plants"])
        infected = binomial(keys[0], X_["healthy"], risk)
        showing = binomial(keys[1], X_["latent"], theta_["onset"])
        removed = binomial(keys[2], X_["infectious"], theta_["removal"])
        return {
            "healthy": X_["healthy"] - infected,
            "latent": X_["latent"] + infected - showing,
            "infectious": X_["infectious"] + showing - removed,
        }

    def dmeas(Y_, X_, theta_, covars, t):
        return poisson.logpmf(Y_["reports"], theta_["reported"] * X_["infectious"] + 0.1)

    state = {"healthy": values["plants"] - first, "latent": 0.0, "infectious": float(first)}
    return _pomp(reports, None, values, state, rproc, dmeas, None)


def log_likelihood(model: pypomp.Pomp, particles: int, seed: int) -> float:
    model.pfilter(J=particles, key=jax.random.key(seed))
    return float(np.asarray(model.results_history[-1].logLiks).item())


def mif(model: pypomp.Pomp, particles: int, passes: int, step: float, seed: int) -> dict:
    """Iterated filtering from the model's own values, which it leaves as they were."""
    start = model.theta
    steps = pypomp.RWSigma(dict.fromkeys(cases.BOUNDS, step)).geometric_cooling(
        0.1 ** (50 / passes)
    )
    model.mif(J=particles, M=passes, rw_sd=steps, key=jax.random.key(seed))
    return _restore(model, start)


def train(model: pypomp.Pomp, particles: int, passes: int, step: float, seed: int) -> dict:
    """The same, by Adam on pypomp's differentiable filter."""
    start = model.theta
    rates = pypomp.LearningRate(dict.fromkeys(cases.BOUNDS, np.geomspace(step, step / 10, passes)))
    model.train(J=particles, M=passes, eta=rates, key=jax.random.key(seed), alpha=1.0, n_monitors=0)
    return _restore(model, start)


def _restore(model: pypomp.Pomp, start: pypomp.PompParameters) -> dict[str, float]:
    found, model.theta = model.theta.params(as_list=True)[0], start
    return {name: float(value) for name, value in found.items()}


def _lognormal(observed: dict, predicted: dict, sds: dict[str, float]) -> jax.Array:
    total = 0.0
    for name, sd in sds.items():
        missing = jnp.isnan(observed[name])
        value, median = (jnp.log(jnp.where(missing, 1, x[name])) for x in (observed, predicted))
        total += jnp.where(missing, 0, norm.logpdf(value, median, sd) - value)
    return jnp.maximum(total, -1e6)


def _pomp(observations, covariates, values, state, rproc, dmeas, transform) -> pypomp.Pomp:
    def rinit(theta_, key, covars, t0):
        return state

    return pypomp.Pomp(
        ys=observations.set_axis(observations.index.astype(float)),
        theta=pypomp.PompParameters(values),
        statenames=list(state),
        t0=0.0,
        rinit=rinit,
        rproc=rproc,
        dmeas=dmeas,
        par_trans=transform,
        dt=1.0,
        covars=None if covariates is None else covariates.set_axis(covariates.index.astype(float)),
    )
