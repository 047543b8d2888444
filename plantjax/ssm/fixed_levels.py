"""Levels of a free parameter that the config fixes, such as the reference of a `per`.

Every method reads a unit's values as `values[space.index]`, and a fixed level has no coordinate.
Its units therefore point at another level of the same parameter. That value has no effect on them,
because the model is built with the fixed value in its place: see `derived_values`.
"""

import numpy as np

from plantjax.ssm.inference_problem import InferenceProblem


def columns_of(parameter: str) -> tuple[str, str]:
    """The dataset's columns for whether a unit's level is fixed, and for its value if it is."""
    return f"{parameter} is fixed", f"{parameter} fixed at"


def fixed_values(inference: InferenceProblem) -> np.ndarray:
    """As [units, free parameters]: the value of the unit's level if it is fixed, and else NaN."""
    dataset = inference.dataset
    found = np.full(inference.space.index.shape, np.nan)
    for column, name in enumerate(inference.free):
        if (names := columns_of(name))[0] in dataset.parameters:
            flag, value = np.asarray(dataset.values).T[list(map(dataset.parameters.index, names))]
            found[:, column] = np.where(flag > 0, value, np.nan)
    return found


def is_fixed(inference: InferenceProblem) -> np.ndarray:
    """Which entries of `space.index` have no effect on their unit."""
    return ~np.isnan(fixed_values(inference))


def owner_of_coordinate(inference: InferenceProblem, of_unit: np.ndarray) -> np.ndarray:
    """Each coordinate's group, if the groups of units share none."""
    unit, column = np.nonzero(~is_fixed(inference))
    owners = np.zeros(len(inference.space), int)
    owners[inference.space.index[unit, column]] = of_unit[unit]
    return owners
