"""Trained terms in a result: plain tables, and a record of the model that they fit.

The table `weights` has a row for each weight, and a column for each component of the uncertainty.
The components are no estimates of the user's, so they stand apart: in the summary under
"components", and with the parameters in the table `joint_covariance`.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd

from plantjax.core.learned import LearnedLayout, TrainedTerm, component_id
from plantjax.core.parameter_ids import ParameterId
from plantjax.results.result import Result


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
