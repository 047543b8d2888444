"""The learned terms of a problem: which the config frees, and the weights that a fit gave them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plantjax.core.learned import LearnedLayout, TrainedTerm, component_id, directions_key
from plantjax.core.model import Parameter, StaticModel
from plantjax.problem.config import ConfigError, Varying
from plantjax.problem.parameters import Choice, Request, choose_shared


def without_terms(entries: Mapping[str, Any], layouts: Sequence[LearnedLayout]) -> dict[str, Any]:
    """The config's other entries. One for a learned term can only free it."""
    names = {layout.name for layout in layouts}
    for name in names.intersection(entries):
        if not isinstance(entries[name], Varying) or entries[name].model_fields_set:
            raise ConfigError(
                f"parameters.{name}",
                f"it is a learned term, which all units share; write {name} = {{}} to train it, or "
                "leave it out to keep the model's weights",
            )
    return {name: entry for name, entry in entries.items() if name not in names}


def component_choices(trained: Mapping[str, TrainedTerm]) -> list[Choice]:
    """A standard normal coordinate for each component of the terms' uncertainty."""
    count = max((len(term.directions) for term in trained.values()), default=0)
    declared = Parameter(0.0, doc="component of the uncertainty of the learned terms")
    entry = Varying.model_validate({"start": 0.0, "prior": "normal(0, 1)"})
    ids = map(component_id, range(count))
    return [choose_shared(Request(own, own.name, declared, entry)) for own in ids]


def weight_arrays(
    static_model: StaticModel, trained: Mapping[str, TrainedTerm]
) -> dict[str, np.ndarray]:
    """For `Dataset.weights`."""
    arrays = {name: layout.initial for name, layout in static_model.learned.items()}
    for name, term in trained.items():
        arrays[name] = term.weights
        if len(term.directions):
            arrays[directions_key(name)] = term.directions
    return arrays
