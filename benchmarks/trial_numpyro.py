"""The simulated variety trial in NumPyro: non-centred, with thermal time computed once."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.special import ndtr

from benchmarks.harness import CORES
from benchmarks.trial_cases import MEDIANS, OUTPUTS, SDS, TIMES, VarietyTrial
from plantjax.bayes.diagnostics import mixing

_WARM_UP, _BLOCK = 300, 20


def predictor(trial: VarietyTrial) -> Callable[[Any, Any], Any]:
    """From each plot's `rue` and `allocation_median` to its masses, as [outputs, times, plots]."""
    weather = trial.weather.set_index("date")
    seasons = [weather.loc[pd.date_range(day, periods=TIMES[-1])] for day in trial.units["start"]]
    warmth = np.array([(own["tmin"] + own["tmax"]) / 2 for own in seasons]).T.clip(0)
    clock = warmth.cumsum(0) - warmth
    log_clock = np.log(clock.clip(1e-100))
    emerged = ((clock + warmth - 200) / warmth.clip(1e-9)).clip(0, 1)
    light = 0.95 * 0.48 * emerged * np.array([own["radiation"] for own in seasons]).T
    shade = -0.7 / 100 * (1 - np.asarray(ndtr((log_clock - np.log(3000)) / 0.4)))
    before = 1.0 * (np.arange(TIMES[-1]) < np.array(TIMES)[:, None])

    def predicted(rue: Any, median: Any) -> Any:
        share = 0.9 - 0.75 * ndtr((log_clock - jnp.log(median)) / 0.4)

        def grow(leaf: Any, today: Any) -> tuple[Any, Any]:
            made = rue * today[0] * (1 - jnp.exp(today[1] * leaf))
            return leaf + today[2] * made, made

        made = jax.lax.scan(grow, jnp.ones_like(rue), (light, shade, share))[1]
        return jnp.stack([1 + before @ (share * made), before @ ((1 - share) * made)])

    return predicted


class Race(NamedTuple):
    seconds: float
    ess: float  # the least of the medians' and the sds'
    iterations: int  # of each chain, with its warm-up


def race(trial: VarietyTrial, ess: float, most_seconds: float) -> Race:
    """A chain on each core, from the true medians and sds, until the ESS or the time is reached."""
    import numpyro
    from numpyro.distributions import HalfNormal, LogNormal, Normal
    from numpyro.infer import NUTS, init_to_value

    began, predicted, units = time.perf_counter(), predictor(trial), trial.units
    rows = trial.observations.set_index("unit").loc[units["unit"], OUTPUTS]
    observed = rows.to_numpy().reshape(len(units), len(TIMES), -1).T
    levels = {name: pd.factorize(units[name if name in units else "unit"])[0] for name in SDS}
    medians = np.array(list(MEDIANS.values()))

    def model() -> None:
        values = numpyro.sample("medians", LogNormal(np.log(medians), 0.5))
        sds = numpyro.sample("sds", HalfNormal(np.full((len(SDS), 2), 0.3)))
        errors = numpyro.sample("errors", HalfNormal(np.full(len(OUTPUTS), 0.3)))
        for sd, (name, level) in zip(sds, levels.items(), strict=True):
            normals = numpyro.sample(name, Normal(np.zeros((level.max() + 1, 2))))
            values = values * jnp.exp(sd * normals[level])
        law = LogNormal(jnp.log(predicted(*values.T)), errors[:, None, None])
        numpyro.sample("data", law, obs=observed)

    start = {name: np.zeros((level.max() + 1, 2)) for name, level in levels.items()}
    start |= {"medians": medians, "errors": np.full(len(OUTPUTS), 0.1)}
    start["sds"] = np.outer(list(SDS.values()), [1, 1])
    kernel = NUTS(model, init_strategy=init_to_value(values=start))
    keys = jax.random.split(jax.random.PRNGKey(0), CORES)
    states = [kernel.init(key, _WARM_UP, model_args=(), model_kwargs={}) for key in keys]
    step = jax.jit(lambda state: kernel.sample(state, (), {}))
    draws: list[list[np.ndarray]] = [[] for _ in states]

    def is_late() -> bool:
        return time.perf_counter() - began > most_seconds

    def advance(chain: int) -> None:
        for _ in range(_BLOCK):
            states[chain] = state = step(states[chain])
            own = [np.ravel(state.z[name]) for name in ("medians", "sds", "errors")]
            draws[chain].append(np.concatenate(own))
            if is_late():
                return

    reached, length = 0.0, 0
    with ThreadPoolExecutor(CORES) as threads:
        while reached < ess and not is_late():
            list(threads.map(advance, range(CORES)))
            if (length := min(map(len, draws))) >= _WARM_UP + _BLOCK:
                kept = np.array([own[_WARM_UP:length] for own in draws])
                reached = float(mixing(kept).ess.min())
    return Race(time.perf_counter() - began, reached, length)
