"""Whether units that have a level in common, such as a site, differ from the model in the same way.

Model error is independent between units. If it is in fact shared, the units are fewer independent
observations than they seem, and confidence intervals and totals are too narrow.

1. Take each unit's mean standardised residual of each output, from the model without its model
   error. For a stochastic model those are the innovations of a filter.
2. For each covariate, compare its levels by a one-way analysis of variance.
3. Name the covariate with the least p, if that is significant after Bonferroni's correction and
   its design effect (Kish 1965) is large enough to matter.
"""

import dataclasses

import numpy as np
from scipy.special import fdtrc

from plantjax.problem.problem import Problem
from plantjax.ssm import simulation, trajectories
from plantjax.ssm.inference_problem import InferenceProblem
from plantjax.ssm.outcome import Finding, Outcome, Trajectories
from plantjax.workflows.model_choice import standardised_residuals

_SIGNIFICANCE = 0.01
_LEAST_DESIGN_EFFECT = 2.0
_FEWEST_REPLICATES = 4  # units beyond the first of each level


def with_shared_errors_tested(problem: Problem, outcome: Outcome, seed: int) -> Outcome:
    """For a fit whose model error the config or a saved fit has decided."""
    if not (problem.inference.dataset.structure.discrepancy and outcome.estimates):
        return outcome
    findings = [*outcome.findings, *shared_error_findings(problem, outcome, seed)]
    return dataclasses.replace(outcome, findings=findings)


def shared_error_findings(problem: Problem, outcome: Outcome, seed: int) -> list[Finding]:
    """A warning, if one is due, from a fit of this problem."""
    inference = problem.inference
    columns = {
        name: levels
        for name, levels in problem._spec.covariates.items()
        if _has_replicates(levels[levels != ""])
    }
    if not columns or inference.population or problem._spec.groups:
        return []
    series, scores = _residuals(inference, outcome, seed)
    usable = np.isfinite(scores)
    series, place = np.unique(series[usable], return_inverse=True)
    means = np.bincount(place, scores[usable]) / np.bincount(place)
    unit, output = np.divmod(series, len(inference.dataset.errors))
    tests = []
    for name, levels in columns.items():
        for position, error in enumerate(inference.dataset.errors):
            rows = (output == position) & (levels[unit] != "")
            # The plots of a trial are often given one date, which says nothing of their errors.
            if not error.event and _has_replicates(levels[unit[rows]]):
                tests.append((*analysis_of_variance(means[rows], levels[unit[rows]]), name))
    found = [
        (p, name)
        for p, design_effect, name in tests
        if p * len(tests) < _SIGNIFICANCE and design_effect > _LEAST_DESIGN_EFFECT
    ]
    if not found:
        return []
    name = min(found)[1]
    return [
        Finding(
            f"Units with the same {name!r} differ from the model in the same way, but model error "
            "is independent between units. So the confidence intervals, and those of totals, are "
            f"too narrow. Let a parameter vary with {name!r}, by `per` or by a random effect."
        )
    ]


def _residuals(
    inference: InferenceProblem, outcome: Outcome, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """As `standardised_residuals` gives them, which would simulate any model error."""
    dataset, observations = inference.dataset, inference.observations
    if dataset.structure.is_stochastic or not dataset.structure.discrepancy:
        return standardised_residuals(inference, outcome, seed)
    values, structure = outcome.values(inference.space), dataset.structure
    dataset = dataclasses.replace(
        dataset, structure=dataclasses.replace(structure, discrepancy=None)
    )
    plain = dataclasses.replace(inference, dataset=dataset).with_trained(outcome.trained)
    times, runs = simulation.simulate(plain, values, 1, seed)
    fitted = Trajectories(times, {"mean": {name: table[:, 0] for name, table in runs.items()}})
    predicted = trajectories.at_measurements(dataset, fitted, "mean", observations)
    scores = trajectories.residuals(inference, values, predicted)
    return observations.unit.astype(int) * len(dataset.errors) + observations.output, scores


def analysis_of_variance(values: np.ndarray, levels: np.ndarray) -> tuple[float, float]:
    """The p of the F test, and the design effect.

    That is the variance of the mean, as a multiple of what it would be for independent values.
    """
    level = np.unique(levels, return_inverse=True)[1]
    counts = np.bincount(level)
    fitted = (np.bincount(level, values) / counts)[level]
    between = np.square(fitted - values.mean()).sum() / (len(counts) - 1)
    within = np.square(values - fitted).sum() / (len(values) - len(counts))
    with np.errstate(divide="ignore", invalid="ignore"):
        p = fdtrc(len(counts) - 1, len(values) - len(counts), between / within)
        return float(p), float(between / values.var(ddof=1))


def _has_replicates(levels: np.ndarray) -> bool:
    return 2 <= len(set(levels)) <= len(levels) - _FEWEST_REPLICATES
