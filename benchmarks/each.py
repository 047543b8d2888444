"""A thousand plots fitted separately, beside a loop of SciPy fits over a jitted likelihood.

The loop starts once and gives no intervals. Our time has the default search and every interval.
"""

import pickle
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
from scipy.optimize import minimize

import plantjax as pj
from benchmarks import plots
from benchmarks.harness import Row, agree, in_process, warm
from plantjax.core.space import constrained
from plantjax.likelihoods.exact import ExactLikelihood

PLOTS = 1_000
ERRORS = {
    "known sd": {"sd": plots.ERROR_SD},
    "estimated sd": {},
    "combined law": {"law": "combined"},
}

_WHOLE = """
import pickle, time, plantjax as pj
from benchmarks.harness import peak_gigabytes
problem = pickle.load(open({path!r}, "rb")).problem()
fit = pj.fit(problem, each="unit")
began = time.perf_counter()
fit.save({path!r} + "-fit")
print(time.perf_counter() - began, peak_gigabytes())
"""


def run() -> Iterator[Row]:
    for example in plots.DESIGNS:
        trial = plots.simulated(example, PLOTS)
        for words, error in ERRORS.items():
            yield _race(f"{PLOTS:,} {example} plots, {words}", trial, trial.problem(error))
        yield from _ten_times(example, trial)


def scipy_loop(problem: pj.Problem) -> Callable[[], np.ndarray]:
    """Each plot's highest log-likelihood. The data are built into the program, which is fastest."""
    exact = ExactLikelihood(problem.inference.dataset, problem.inference.free)
    space = problem.inference.space

    @jax.jit
    def both(point: jax.Array, unit: int) -> jax.Array:
        value, slope = jax.value_and_grad(lambda x: -exact(unit, constrained(space.layout, x)[0]))(
            point
        )
        return jax.numpy.append(value, slope)

    def objective(point: np.ndarray, unit: int) -> tuple[float, np.ndarray]:
        found = np.asarray(both(point, unit))
        return found[0], found[1:]

    fit = partial(minimize, objective, space.origin, jac=True, method="L-BFGS-B")
    return lambda: -np.array([fit(args=(unit,)).fun for unit in range(exact.dataset.units)])


def _race(case: str, trial: plots.Trial, problem: pj.Problem) -> Row:
    loop, ours = scipy_loop(problem), partial(pj.fit, problem, each="unit")
    fit = ours()
    gaps = fit.status["log_likelihood"].to_numpy() - loop()
    agree(f"{case}: the share of plots with a lower peak", (gaps < -0.01).mean(), 0, within=0.01)
    covered = trial.coverage(fit.estimates)
    note = (
        f"peak lower in {(gaps < -0.01).sum()} and higher in {(gaps > 0.01).sum()}; "
        f"coverage {covered.min():.1%} to {covered.max():.1%}"
    )
    return Row(case, *warm(ours), "SciPy loop", *warm(loop, repeats=1), target=10, note=note)


def _ten_times(example: str, trial: plots.Trial) -> Iterator[Row]:
    large, case = plots.simulated(example, 10 * PLOTS), f"{10 * PLOTS:,} {example} plots"
    fits = (partial(pj.fit, own.problem(), each="unit") for own in (trial, large))
    few, many = warm(*fits, repeats=3)
    yield Row(f"{case}, estimated sd", many, note=f"{many / few:.1f} times as long as {PLOTS:,}")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "trial")).write_bytes(pickle.dumps(large))
        seconds, said = in_process(_WHOLE.format(path=str(path)))
    saving, peak = map(float, said.split())
    note = f"{saving:.1f} s of it for bands, files and report; peak memory {peak:.2f} GB"
    yield Row(f"{case}, cold, to a saved result", seconds, note=note)
