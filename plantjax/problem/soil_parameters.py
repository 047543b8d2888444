"""The parameters that a model takes from the soil profiles of DSSAT experiments."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from plantjax.core.model import Curve, Model
from plantjax.problem.model_parameters import set_by_instance
from plantjax.problem.parameters import Request
from plantjax.problem.sheet import Sheet
from plantjax.problem.treatments import experiment_of
from plantjax.problem.units import Units
from plantjax.readers.dssat.soil import SOIL_COVARIATES


def with_soil_values(
    model: Model | Curve, requests: Sequence[Request], units: Units, notes: list[str]
) -> tuple[list[Request], dict[str, np.ndarray]]:
    """The requests, and each unit's value of those that only its soil gives."""
    if isinstance(model, Curve) or not any(map(experiment_of, units.listings)):
        return list(requests), {}
    offered, own = model.parameters_from_soil(_soils(units)), set_by_instance(model)
    sourced, taken = [], {}
    for request in requests:
        name, declared = request.name, request.declared
        is_given = request.entry is not None or declared.source or name in own
        values = None if is_given else offered.get(name)
        if values is not None and (declared.default is None or not np.isnan(values).all()):
            for listing in units.listings:
                _check(request, values[listing.unit], listing)
            taken[name] = values
            declared = dataclasses.replace(declared, source="the soil profile")
        sourced.append(request._replace(declared=declared))
    if taken:
        notes.append(f"Each unit's soil profile gave its {', '.join(taken)}.")
    return sourced, taken


def _soils(units: Units) -> dict[str, np.ndarray]:
    soils = {name: np.full(len(units.names), np.nan) for name in SOIL_COVARIATES}
    for listing in units.listings:
        for name, values in soils.items():
            values[listing.unit] = listing.table.numbers(name)
    return soils


def _check(request: Request, values: np.ndarray, listing: Sheet) -> None:
    name, declared, table = request.name, request.declared, listing.table
    advice = f"give {name} under [parameters] or in a parameter file"
    causes = listing.absent[SOIL_COVARIATES[0]]
    table.refuse(
        np.isnan(values),
        lambda row: (
            f"the model takes {name} from the soil, but {causes[table.rows[row]]}; {advice}"
        ),
    )
    table.refuse(
        (values < declared.lower) | (values > declared.upper),
        lambda row: f"the soil gives {name} = {values[row]:g}, outside its bounds; {advice}",
    )
