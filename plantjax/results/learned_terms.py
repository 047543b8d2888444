"""Trained terms in a result: plain tables, and a record of the model that they fit.

The table `weights` has a row for each weight, and a column for each component of the uncertainty.
The components are no estimates of the user's, so they stand apart: in the summary under
"components", and with the parameters in the table `joint_covariance`.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree

from plantjax.core.exceptions import InputError
from plantjax.core.learned import LearnedLayout, TrainedTerm, component_id
from plantjax.core.model import Curve, Model, learned_layouts
from plantjax.core.parameter_ids import ParameterId
from plantjax.results.result import Result

_TOLERANCE = 1e-3  # a fit may have run in float32


def with_terms_recorded(
    result: Result, layouts: Mapping[str, LearnedLayout], trained: Mapping[str, TrainedTerm]
) -> Result:
    """The result with the weights, and with the components taken out of its estimates."""
    if not trained:
        return result
    summary, tables = result.summary, dict(result.tables.makers)
    summary["learned"] = {
        name: {"weights": layouts[name].size, "shapes": layouts[name].shapes, "probe": term.probe}
        for name, term in trained.items()
    }
    summary["fixed"] = _split(summary["fixed"])[0]
    summary["parameters"], summary["components"] = _split(summary["parameters"])
    tables["weights"] = partial(_weights_table, trained)
    names = list(summary["parameters"])
    if summary["components"] and "estimates" in tables:
        tables["estimates"] = lambda: _rows_of(result.tables["estimates"], names)
    if summary["components"] and "covariance" in tables:
        tables["joint_covariance"] = tables["covariance"]
        columns = ["parameter", *names]
        tables["covariance"] = lambda: _rows_of(result.tables["covariance"], names)[columns]
    return Result(summary, tables, draws=result._draws)


def with_components(saved: Result) -> Result:
    """The result with the components among its estimates again, to serve as a prior."""
    if not (components := saved.summary.get("components")):
        return saved
    summary = saved.summary | {"parameters": saved.summary["parameters"] | components}
    tables = {name: partial(saved.tables.__getitem__, name) for name in saved.tables}
    rows = pd.DataFrame.from_dict(summary["parameters"], orient="index")
    tables["estimates"] = partial(rows.reset_index, names="parameter")
    if "joint_covariance" in tables:
        tables["covariance"] = tables["joint_covariance"]
    return Result(summary | {"components": {}}, tables, draws=saved._draws)


def trained_terms(saved: Result, model: Model | Curve) -> dict[str, TrainedTerm]:
    """A result's terms, unless they do not fit the model."""
    layouts, found = {layout.name: layout for layout in learned_layouts(model)}, {}
    for name, record in saved.summary["learned"].items() if "weights" in saved.tables else ():
        if name not in layouts:
            raise InputError(
                f"the saved fit trained {name}, but {type(model).__name__} has no learned term of "
                "that name; use the model of that fit"
            )
        rows = saved.weights[saved.weights["term"] == name]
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


def with_trained_weights[Definition: Model | Curve](saved: Result, model: Definition) -> Definition:
    if not isinstance(model, Model | Curve):
        raise InputError(f"expected an instance of the model, such as problem.model, not {model!r}")
    if not (trained := trained_terms(saved, model)):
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


def _split(rows: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    components = {name: rows[name] for name in rows if ParameterId.parse(name).is_component}
    return {name: rows[name] for name in rows if name not in components}, components


def _rows_of(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    return table[table["parameter"].isin(names)].reset_index(drop=True)


def _weights_table(trained: Mapping[str, TrainedTerm]) -> pd.DataFrame:
    parts = []
    for name, term in trained.items():
        columns = {component_id(at).field: own for at, own in enumerate(term.directions)}
        parts.append(pd.DataFrame({"term": name, "weight": term.weights} | columns))
    return pd.concat(parts, ignore_index=True)
