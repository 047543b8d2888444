"""What follows EM: confidence intervals and warnings, or another method from its optimum."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from plantjax.estimation.checking.check import NOT_A_PEAK
from plantjax.estimation.mle import maximum_likelihood
from plantjax.ssm.inference_problem import Progress
from plantjax.ssm.outcome import Columns, Finding, Outcome
from plantjax.trees import search, uncertainty
from plantjax.trees.coordinates import LEAST_VERTICES, TreeCoordinates, groups_of
from plantjax.trees.decoding import Decoded, decode
from plantjax.trees.em import iterate, side_by_side
from plantjax.trees.emissions import LOG_ZERO, ContinuousEmission
from plantjax.trees.fitting import TreeFit
from plantjax.trees.model import TreeInferenceProblem, TreeModels
from plantjax.trees.posterior import sample_posterior
from plantjax.trees.starts import random_models

_FEW_VERTICES = 3


def first_calls(
    method: str, inference: TreeInferenceProblem, states: Sequence[int]
) -> Iterator[Callable[[], object]]:
    """A call of each program that a fit is sure to need, for `compile_ahead`."""
    counts, random = sorted(set(states), reverse=True), np.random.default_rng(0)
    for count in counts:
        model = random_models(inference, count, 1, random)
        yield partial(iterate, inference, model, side_by_side(inference, count))
        yield partial(decode, inference, model)
        if len(counts) == 1 and method != "nuts":
            yield partial(uncertainty.first_call, inference, model)


def finish(
    method: str,
    inference: TreeInferenceProblem,
    fit: TreeFit,
    priors: Mapping[str, str],
    *,
    seed: int,
    progress: Progress,
    **options: Any,
) -> tuple[TreeModels, Decoded, Outcome]:
    """The method's model, its decoding of the vertices, and its estimates."""
    model, decoded, runs = fit.model, fit.decoded, fit.runs
    groups = groups_of(inference, model, decoded)
    at_best = runs.log_likelihood > runs.log_likelihood[0] - search.SAME_MAXIMUM
    diagnostics = {
        "starts": len(at_best),
        "starts_at_best": len(np.unique(runs.origin[at_best])),  # variants of one start count once
        "iterations": int(runs.iterations[0]),
        "em_log_likelihood": decoded.log_likelihood,
        "intervals": "wald",
    }
    tables: dict[str, Any] = {"starts": partial(_starts_table, runs)}
    if method == "nuts":
        model, outcome = sample_posterior(
            inference, model, groups, priors, seed, progress, **options
        )
        decoded = decode(inference, model)
        del diagnostics["intervals"]
        outcome = dataclasses.replace(
            outcome,
            log_likelihood=decoded.log_likelihood,
            log_likelihood_se=0.0,
            findings=[*outcome.findings, *_warnings(inference, fit)],
            diagnostics=diagnostics | outcome.diagnostics,
            tables=tables,
        )
        return model, decoded, outcome
    converged, findings = bool(runs.converged[0]), []
    if method == "mle" or not converged:  # EM can be very slow along an almost flat ridge
        parameterisation = TreeCoordinates.of(
            inference, model, [group for group in groups if group.informed]
        )
        maximised = maximum_likelihood(
            parameterisation.likelihood,
            parameterisation.space(1e-10),
            seed=seed,
            progress=progress,
            starts=1,
        )
        assert maximised.estimates is not None
        model = parameterisation.layout.model(maximised.estimates.value)
        decoded, converged = decode(inference, model), maximised.converged
    if not converged:
        findings.append(Finding(NOT_A_PEAK))
    progress("standard errors", 0, None)
    estimates = uncertainty.wald_estimates(inference, model, groups)
    outcome = Outcome(
        log_likelihood=decoded.log_likelihood,
        log_likelihood_se=0.0,
        converged=converged,
        estimates=estimates,
        findings=findings + _warnings(inference, fit),
        diagnostics=diagnostics,
        tables=tables,
    )
    return model, decoded, outcome


def _warnings(inference: TreeInferenceProblem, fit: TreeFit) -> list[Finding]:
    model, warnings = fit.model, []
    tried = [candidate["states"] for candidate in fit.candidates]
    if len(tried) > 1 and model.states == max(tried):
        warnings.append(f"The most states tried, {model.states}, scored best. Try more as well.")
    sizes = fit.decoded.probabilities.sum(0)
    if model.states > 1 and sizes.min() < _FEW_VERTICES:
        warnings.append(
            f"State {sizes.argmin() + 1} accounts for only {sizes.min():.1f} vertices. Try fewer "
            "states, or look in states.csv for a mistyped value."
        )
    measured = ~np.isnan(inference.values).T @ fit.decoded.probabilities > LEAST_VERTICES
    for j, (name, law, laws) in enumerate(
        zip(inference.names, inference.laws, model.emissions, strict=True)
    ):
        if isinstance(law, ContinuousEmission):
            spread = laws["cv" if "cv" in laws else "sd"][:, 0]
            narrow = np.flatnonzero(
                measured[j] & (spread <= 1.001 * inference.columns[j].resolution)
            )
            if len(narrow):
                warnings.append(
                    f"In state {' and '.join(map(str, narrow + 1))}, {name} is close to one "
                    "repeated value, so its spread is held at half the usual gap between values. "
                    "If that value stands for “not measured”, list it under `missing`."
                )
    return list(map(Finding, warnings))


def _starts_table(runs: search.EmRuns) -> Columns:
    return {
        "start": np.arange(len(runs.converged)) + 1,
        "status": np.where(runs.converged, "converged", "stopped early"),
        "log_likelihood": np.where(
            runs.log_likelihood > runs.log_likelihood[0] + LOG_ZERO / 2,
            runs.log_likelihood,
            -np.inf,
        ),
        "iterations": runs.iterations,
    }
