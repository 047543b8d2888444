"""Sobol indices and Morris's elementary effects through time, by SALib on batched runs.

Sobol indices (Sobol 2001), by the estimators of Saltelli et al. (2010):

1. Draw two quasi-random samples of the parameters, A and B. AB_i is A with column i from B.
2. The first-order index is mean(f(B) (f(AB_i) − f(A))) / Var f.
3. The total index is mean((f(A) − f(AB_i))²) / (2 Var f).

Morris screening (Morris 1991; Campolongo et al. 2007):

1. Draw trajectories on a grid, each of which changes one parameter at a time.
2. An elementary effect is the change in f, divided by that step.
3. Report their mean μ, their mean absolute value μ* and their sd σ.

Departures: the Monte Carlo error comes from blocks of the design, and not from a bootstrap. Process
noise is one more Sobol factor. Morris's levels are the midpoints of equally likely classes, since a
distribution's range may be infinite. Its runs have no noise, unless some draws are discrete: an
event whose probability is under a half would then never happen.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from SALib.analyze import morris, sobol
from SALib.sample import morris as morris_design
from SALib.sample import sobol as sobol_design

from plantjax.core.exceptions import InputError, unknown
from plantjax.core.numerics import next_power_of_two
from plantjax.core.structure import Field
from plantjax.ssm.dataset import check_size
from plantjax.ssm.fixed_levels import is_fixed
from plantjax.ssm.inference_problem import InferenceProblem, Progress, silent
from plantjax.ssm.outcome import Columns, Finding, Outcome
from plantjax.ssm.simulation import Plot, grow, timeline, typical_units
from plantjax.workflows.sensitivity.factors import NOISE, Factor, parameter_factors, plants_at

MAX_TIMES = 40
MAX_UNITS = 6
_BLOCKS = 8  # of the Sobol design, whose scatter gives the Monte Carlo error
_LEVELS = 4
_ROUGH = 0.05
_TOLERATED_FAILURES = 0.05


class Indices(NamedTuple):
    """Arrays by name, each [cells, groups]. A cell is one output at one time and rank."""

    columns: dict[str, np.ndarray]
    runs: int
    failed: float  # the share of the design left out, for values that were not finite


def _units_to_study(inference: InferenceProblem) -> list[int]:
    """A unit whose level is fixed lacks a factor, so it serves only if all units lack one."""
    units, fixed = typical_units(inference), is_fixed(inference).sum(1)
    fewest = fixed.min()
    return sorted([unit for unit in units if fixed[unit] == fewest][:MAX_UNITS])


def sensitivity(
    inference: InferenceProblem,
    *,
    seed: int,
    progress: Progress = silent,
    method: str = "both",
    samples: int = 1024,
    trajectories: int = 50,
    spread: float = 0.2,
    outputs: Sequence[str] = (),
    changes_of: Callable[[int], dict[str, float]] | None = None,
) -> Outcome:
    """The indices of each free or random parameter, for each output over time.

    `changes_of` gives the values, for a unit, that replace the problem's own.
    """
    fields, units = _fields(inference, outputs), _units_to_study(inference)
    structure = inference.dataset.structure
    parts, runs, failed = [], 0, 0.0
    for done, unit in enumerate(units):
        progress("varying the parameters", done, len(units))
        times, places = timeline(inference.dataset, unit)
        kept = np.linspace(0, len(times) - 1, MAX_TIMES).round().astype(int)
        changes = {name: values[unit] for name, values in inference.changes().items()}
        changes |= changes_of(unit) if changes_of else {}
        plot = Plot(
            inference.dataset, unit, changes, {field.name: places[kept] for field in fields}
        )
        distinct = np.unique(kept, return_index=True)[1]
        run = partial(_run, inference, plot, distinct, seed)
        factors = parameter_factors(inference, unit, spread)
        noisy = [*factors, *[Factor(NOISE, NOISE, "")] * structure.is_stochastic]
        found = []
        if method != "morris":
            found.append(_sobol(run, noisy, next_power_of_two(samples), seed))
        if method != "sobol":
            for_morris = partial(_with_noise, run) if structure.discrete_draws else run
            found.append(_morris(for_morris, factors, trajectories, seed))
        groups = _groups(factors if method == "morris" else noisy)
        rows = _rows(unit, times[kept[distinct]], fields, groups, found)
        # An event has one time, which is known at the end.
        early = np.isin(rows["output"], structure.events) & (rows["time"] < rows["time"].max())
        parts.append({key: column[~early] for key, column in rows.items()})
        runs += sum(indices.runs for indices in found)
        failed = max(failed, *(indices.failed for indices in found))

    table = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    laws = {factor.name: factor.law for factor in parameter_factors(inference, units[0], spread)}
    return Outcome(
        converged=failed <= _TOLERATED_FAILURES,
        findings=_findings(table, failed),
        diagnostics={"runs": runs, "ranges": laws},
        tables={"sensitivity": table.copy, "ranking": partial(_ranking, table)},
    )


Run = Callable[[list[Factor], np.ndarray], np.ndarray]


def _run(
    inference: InferenceProblem,
    plot: Plot,
    times: np.ndarray,
    seed: int,
    factors: list[Factor],
    quantiles: np.ndarray,
) -> np.ndarray:
    """Every cell's value, for each row of a design."""
    sizes = [
        field.size for field in inference.dataset.structure.outputs if field.name in plot.places
    ]
    check_size("runs × values in a run", len(quantiles), MAX_TIMES * sum(sizes) + plot.normals)
    grown = grow(plot, plants_at(plot, factors, quantiles, seed), inference.population)
    blocks = [grown[name][:, times].reshape(len(quantiles), len(times), -1) for name in plot.places]
    return np.concatenate(blocks, axis=2, dtype=float).reshape(len(quantiles), -1)


def _with_noise(run: Run, factors: list[Factor], quantiles: np.ndarray) -> np.ndarray:
    """A run of Morris's design, in which the rows of each trajectory share their process noise."""
    trajectory = np.arange(len(quantiles)) // (len(_groups(factors)) + 1)
    return run([*factors, Factor(NOISE, NOISE, "")], np.column_stack([quantiles, trajectory]))


def _sobol(run: Run, factors: list[Factor], samples: int, seed: int) -> Indices:
    if len(_groups(factors)) == 1 < len(factors):  # SALib would ignore a single group
        raise InputError(
            f"{factors[0].group} are correlated and nothing else varies, so their one Sobol index "
            "is 1. Vary another parameter too, or leave out `correlated`"
        )
    check_size("samples × parameters²", samples, len(factors), len(factors))
    design = sobol_design.sample(_problem(factors), samples, calc_second_order=False, seed=seed)
    values = run(factors, design).reshape(samples, len(_groups(factors)) + 2, -1)
    values = values[np.isfinite(values).all(axis=(1, 2))]
    failed = 1 - len(values) / samples
    if len(values) < 2 * _BLOCKS:
        raise _all_failed()
    ends = values[:, [0, -1]]
    mean, sd = ends.mean((0, 1)), ends.std((0, 1))
    varies = sd > 1e-12 * abs(mean)
    scores = (values[..., varies] - mean[varies]) / sd[varies]
    columns = {"sd": np.repeat((sd * varies)[:, None], values.shape[1] - 2, axis=1)}
    for name, estimator in [("first_order", sobol.first_order), ("total", sobol.total_order)]:
        index, error = np.full((2, *columns["sd"].shape), np.nan)
        for group in range(index.shape[1] * varies.any()):
            a, ab, b = (scores[:, column] for column in (0, group + 1, -1))
            blocks = zip(*(np.array_split(part, _BLOCKS) for part in (a, ab, b)), strict=True)
            index[varies, group] = estimator(a, ab, b)
            error[varies, group] = np.std([estimator(*block) for block in blocks], 0, ddof=1)
        columns |= {name: index, f"{name}_se": error / np.sqrt(_BLOCKS)}
    return Indices(columns=columns, runs=len(design), failed=failed)


def _morris(run: Run, factors: list[Factor], trajectories: int, seed: int) -> Indices:
    problem = _problem(factors)
    design = morris_design.sample(problem, trajectories, _LEVELS, seed=seed)
    shrink = (_LEVELS - 1) / _LEVELS
    values = run(factors, 0.5 + (design - 0.5) * shrink) / shrink
    finite = np.isfinite(values).reshape(trajectories, -1).all(axis=1)
    if finite.sum() < 2:
        raise _all_failed()
    rows = np.repeat(finite, len(design) // trajectories)
    analyse = partial(morris.analyze, problem, design[rows], num_resamples=2, num_levels=_LEVELS)
    cells = [analyse(cell) for cell in values[rows].T]
    # Within a group the parameters move in either direction, so only the size of an effect counts.
    alone = np.array([" + " not in group for group in _groups(factors)])
    columns = {key: np.array([cell[key] for cell in cells]) for key in ("mu", "mu_star", "sigma")}
    columns["mu"][:, ~alone] = np.nan
    return Indices(columns=columns, runs=len(design), failed=1 - finite.mean())


def _problem(factors: list[Factor]) -> dict[str, Any]:
    names = [factor.name for factor in factors]
    grouped = len(_groups(factors)) < len(factors)
    return {"num_vars": len(names), "names": names, "bounds": [[0, 1]] * len(names)} | (
        {"groups": [factor.group for factor in factors]} if grouped else {}
    )


def _groups(factors: list[Factor]) -> list[str]:
    return list(dict.fromkeys(factor.group for factor in factors))


def _findings(table: Columns, failed: float) -> list[Finding]:
    advice = []
    if failed:
        advice.append(
            f"The model gave values that are not finite in {failed:.1%} of the design, which was "
            "left out. Narrow the parameters' ranges."
        )
    if "total" in table and (rough := _mean(table["total_se"] > _ROUGH, table["sd"] > 0)) > 0.2:
        advice.append(
            f"{rough:.0%} of the Sobol indices have a Monte Carlo error above {_ROUGH}. "
            "Run again with more samples (--samples)."
        )
    return [Finding(text) for text in advice]


def _all_failed() -> InputError:
    return InputError("the model's values are hardly ever finite; narrow the parameters' ranges")


def _fields(inference: InferenceProblem, asked: Sequence[str]) -> list[Field]:
    """The outputs asked for, or else those that are not by rank."""
    fields = inference.dataset.structure.outputs
    for name in asked:
        if name not in (known := [field.name for field in fields]):
            raise InputError(f"sensitivity.outputs: {unknown('output', name, known)}")
    chosen = [field for field in fields if (field.name in asked if asked else not field.shape)]
    return chosen or list(fields)


def _rows(
    unit: int, times: np.ndarray, fields: list[Field], groups: list[str], found: list[Indices]
) -> Columns:
    names = np.repeat([field.name for field in fields], [field.size for field in fields])
    ranks = np.concatenate([np.arange(field.size) + len(field.shape) for field in fields])
    time, cell, group = np.indices((len(times), len(names), len(groups))).reshape(3, -1)
    table = {
        "unit": np.full(len(time), unit),
        "time": times[time],
        "output": names[cell].astype(object),
        "rank": ranks[cell],
        "parameter": np.array(groups, object)[group],
    }
    for indices in found:
        for name, array in indices.columns.items():
            missing = [(0, 0), (0, len(groups) - array.shape[1])]
            table[name] = np.pad(array, missing, constant_values=np.nan).ravel()
    return table


def _ranking(table: Columns) -> Columns:
    """Each output's indices over all times and units. Sobol's are weighted by the variance at
    each time (Lamboni et al. 2011), so that days on which nothing varies count for nothing.
    """
    weights = {"mu_star": np.ones(len(table["unit"]))} if "mu_star" in table else {}
    if "total" in table:
        weights = dict.fromkeys(["first_order", "total"], table["sd"] ** 2) | weights
    rows, leading = [], "total" if "total" in table else "mu_star"
    for output in dict.fromkeys(table["output"]):
        block = []
        for parameter in dict.fromkeys(table["parameter"]):
            own = (table["output"] == output) & (table["parameter"] == parameter)
            means = {key: _mean(table[key][own], weights[key][own]) for key in weights}
            block.append({"output": output, "parameter": parameter} | means)
        rows += sorted(block, key=lambda row: -np.nan_to_num(row[leading]))
    return {key: [row[key] for row in rows] for key in rows[0]}


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    used = weights > 0
    return float(np.average(values[used], weights=weights[used])) if used.any() else np.nan
