"""Reading a result's weights back into a model, which must be the one that they were trained in."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree

from plantjax.core.exceptions import InputError
from plantjax.core.learned import LearnedLayout, TrainedTerm
from plantjax.core.model import Curve, Model, learned_layouts

_TOLERANCE = 1e-3  # a fit may have run in float32


def trained_terms(
    summary: Mapping[str, Any], tables: Mapping[str, pd.DataFrame], model: Model | Curve
) -> dict[str, TrainedTerm]:
    """A result's terms, unless they do not fit the model."""
    layouts, found = {layout.name: layout for layout in learned_layouts(model)}, {}
    for name, record in summary["learned"].items() if "weights" in tables else ():
        if name not in layouts:
            raise InputError(
                f"the saved fit trained {name}, but {type(model).__name__} has no learned term of "
                "that name; use the model of that fit"
            )
        rows = tables["weights"][tables["weights"]["term"] == name]
        directions = rows.drop(columns=["term", "weight"]).dropna(axis=1).to_numpy(float).T
        found[name] = TrainedTerm(rows["weight"].to_numpy(float), directions, record["probe"])
        if cause := layouts[name].difference(record["shapes"]) or _change(
            layouts[name], found[name]
        ):
            raise InputError(
                f"the saved weights of {name} do not fit this model: {cause}. Use the model of "
                "that fit, or fit again"
            )
    return found


def with_trained_weights[Definition: Model | Curve](
    summary: Mapping[str, Any], tables: Mapping[str, pd.DataFrame], model: Definition
) -> Definition:
    if not isinstance(model, Model | Curve):
        raise InputError(f"expected an instance of the model, such as problem.model, not {model!r}")
    if not (trained := trained_terms(summary, tables, model)):
        raise InputError("this result has no trained weights")
    layouts = {layout.name: layout for layout in learned_layouts(model)}
    terms = [layouts[name].unflatten(jnp.asarray(own.weights)) for name, own in trained.items()]
    return eqx.tree_at(lambda own: [getattr(own, name) for name in trained], model, terms)


def _change(layout: LearnedLayout, term: TrainedTerm) -> str:
    """Weights of the right shapes may still be meant for another activation, or other code."""
    if not term.probe:
        return ""
    expected = np.array(term.probe["output"], float)
    try:
        output = layout.unflatten(jnp.asarray(term.weights))(
            *map(jnp.asarray, term.probe["inputs"])
        )
    except (TypeError, ValueError, IndexError):
        return "it no longer takes the inputs that it took in the fit"
    found = np.asarray(ravel_pytree(output)[0])[: len(expected)]
    if found.shape == expected.shape and np.allclose(found, expected, _TOLERANCE, 1e-6, True):
        return ""
    return (
        f"with them it gives {found[0]:.4g} where it gave {expected[0]:.4g} in the fit, so an "
        "activation or its code has changed"
    )
