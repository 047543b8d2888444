"""What `simulate` adds when parameters are random: the plants' range, and the crop's yield."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from plantjax.core.exceptions import InputError, unknown
from plantjax.mixed.propagation import propagate
from plantjax.problem.problem import Problem
from plantjax.ssm.inference_problem import Progress
from plantjax.ssm.outcome import Columns, Finding, Outcome
from plantjax.ssm.simulation import typical_units
from plantjax.workflows.saved_fit.uncertainty import SimulationPrior

PLANTS, FEWEST_PLANTS = 10_000, 200
_PLANTS_IN_ALL = 100_000
_DRAWS = 8_192  # of the parameters
_TOLERATED_FAILURES = 0.01
_BAND = ("unit", "time", "output", "rank", "mean", "lower", "upper")


def grow_crop(
    problem: Problem,
    options: Mapping[str, Any],
    uncertainty: SimulationPrior,
    seed: int,
    progress: Progress,
) -> tuple[Outcome, list[str]]:
    """The tables of a whole population, and notes on them."""
    inference, units = problem.inference, sorted(typical_units(problem.inference))
    scalars = inference.dataset.structure.scalar_outputs
    for name in options["harvest"]:
        if name not in scalars:
            raise InputError(f"simulate.harvest: {unknown('whole-plant output', name, scalars)}")
    plants = options["runs"] or int(np.clip(_PLANTS_IN_ALL // len(units), FEWEST_PLANTS, PLANTS))
    draws = uncertainty.draw(_DRAWS, seed) if uncertainty.exists else None
    table, failed = propagate(inference, None, units, plants, seed, progress, draws)
    harvest = _harvest(table, options["harvest"] or scalars, plants, options["density"])
    advice = (
        f"{failed:.2%} of the plants had values that are not finite, and were left out. A normal "
        'parameter can reach 0 or change sign: try random = "lognormal".'
    )
    outcome = Outcome(
        converged=failed <= _TOLERATED_FAILURES,
        findings=[Finding(text) for text in (*uncertainty.warnings, *[advice] * bool(failed))],
        diagnostics={"runs": plants, "density": options["density"]},
        tables={
            "predictions": lambda: {key: table[key] for key in _BAND},
            "population": table.copy,
            "harvest": harvest.copy,
        },
    )
    notes = ["The spreads include the uncertainty of the fit's estimates."] * uncertainty.exists
    if len(units) < inference.dataset.units:
        notes.append(
            "Units with the same weather and parameters are summed up once, by the longest."
        )
    if options["density"] and options["harvest"]:
        rows = zip(harvest["unit"], harvest["output"], harvest["mean_per_m2"], strict=True)
        where = [f" in {name}" * (len(units) > 1) for name in problem.unit_names]
        yields = [f"{output} {mean:,.4g}{where[unit]}" for unit, output, mean in rows]
        notes.append(f"Yield per m²: {'; '.join(yields[:6])}{'; …' * (len(yields) > 6)}.")
    return outcome, notes


def _harvest(table: Columns, outputs: list[str], plants: int, density: float | None) -> Columns:
    """The last row of each output. A square metre holds `density` plants.

    They differ independently, but the uncertainty of their mean is the same for all of them:
    variance = density × (sd² − doubt_sd²) + density² × doubt_sd².
    """
    last = np.append(
        (np.diff(table["unit"]) != 0) | (table["output"][1:] != table["output"][:-1]), True
    )
    chosen = last & np.isin(table["output"], outputs)
    rows = {key: column[chosen] for key, column in table.items() if key != "rank"}
    rows["mean_se"] = rows["sd"] / np.sqrt(plants)
    if not density:
        return rows
    shared = rows.get("doubt_sd", 0) ** 2
    for method in ("", "unscented_"):
        own = np.maximum(rows[f"{method}sd"] ** 2 - shared, 0)
        rows[f"{method}mean_per_m2"] = density * rows[f"{method}mean"]
        rows[f"{method}sd_per_m2"] = np.sqrt(density * own + density**2 * shared)
    return rows
