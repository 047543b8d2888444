"""From a tree model and its states to a `Result`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from plantjax.core.exceptions import count
from plantjax.problem.record import FORMAT, provenance
from plantjax.results.publishing import estimates_table, parameter_entries, platform
from plantjax.results.result import Result
from plantjax.ssm.outcome import Outcome, PosteriorDraws
from plantjax.trees import tables as tree_tables
from plantjax.trees import zones
from plantjax.trees.config import TreeConfig
from plantjax.trees.decoding import Decoded, sample_states
from plantjax.trees.model import TreeInferenceProblem, TreeModels
from plantjax.trees.saved_models import describe_model
from plantjax.trees.specification import TreeSpecification


def publish_trees(
    spec: TreeSpecification,
    config: TreeConfig,
    inference: TreeInferenceProblem,
    model: TreeModels,
    found: Decoded | np.ndarray,
    outcome: Outcome,
    command: str,
    method: str,
    timing: dict[str, float],
    extras: Mapping[str, Any] | None = None,
) -> Result:
    """The result of any command. A simulation has `found` the states themselves."""
    decoded, states = (found, found.states) if isinstance(found, Decoded) else (None, found)
    parameters = parameter_entries(outcome.estimates, {}) if outcome.estimates else {}
    for key, column in outcome.draws.mixing.items() if outcome.draws else ():
        for row, value in zip(parameters.values(), column.tolist(), strict=True):
            row[key] = value
    summary = {
        "format": FORMAT,
        "command": command,
        "method": method,
        "model": config.model,
        "title": f"Hidden Markov tree with {count(model.states, 'state')}",
        "stochastic": True,
        "converged": bool(outcome.converged),
        "warnings": spec.warnings + [finding.text for finding in outcome.findings],
        "notes": list(spec.notes),
        "log_likelihood": float(outcome.log_likelihood),
        "log_likelihood_se": float(outcome.log_likelihood_se),
        "observations": int((~np.isnan(inference.values)).sum()),
        "units": int((inference.forest.parent < 0).sum()),
        "vertices": len(inference.forest),
        **describe_model(inference, model),
        "occupancy": np.bincount(states, minlength=model.states).tolist(),
        "zones": int(zones.zones(inference.forest, states).max()) + 1,
        **(extras or {}),
        "parameters": parameters,
        "fixed": {},
        "output_units": {},
        "diagnostics": outcome.diagnostics,
        "timing": timing,
        "seed": config.seed,
        "precision": config.precision,
        **platform(),
        **provenance(config, spec.checksums),
    }
    tables: dict[str, Callable[[], pd.DataFrame]] = {
        "states": partial(tree_tables.states_table, spec, states, decoded),
        "zones": partial(tree_tables.zones_table, spec, states),
        "vertices": partial(spec.vertices, inference),
        "drawing": partial(tree_tables.drawing_table, spec, states),
    }
    if parameters:
        tables["estimates"] = partial(estimates_table, parameters)
    if decoded:
        summary["viterbi_log_joint"] = decoded.log_joint
        summary["entropy"] = float(decoded.entropy.sum())
        summary["ruptures"] = zones.rupture_rates(inference.forest, decoded)
        summary["transition_counts"] = {
            k: decoded.transitions[e].tolist() for k, e in zones.EDGES.items()
        }
        tables["laws"] = partial(tree_tables.laws_table, inference, model, decoded)
        if config.tree.samples:
            tables["state_samples"] = partial(_samples_table, spec, config, inference, model)
    for name, make in outcome.tables.items():
        tables[name] = partial(lambda make: pd.DataFrame(make()), make)
    files = [name for name, plants in spec.files.items() if plants.mtg and decoded]
    texts = {
        f"states{f'-{turn}' if files[1:] else ''}.mtg": partial(
            tree_tables.labelled_mtg, spec, states, name
        )
        for turn, name in enumerate(files, start=1)
    }
    draws = partial(_draws, list(parameters), outcome.draws) if outcome.draws else None
    return Result(summary, tables, texts, draws=draws)


def _draws(names: list[str], draws: PosteriorDraws, predictive: bool) -> Any:
    from plantjax.results.draws import draws_tree  # xarray is slow to import

    return draws_tree(names, draws, None)


def _samples_table(
    spec: TreeSpecification, config: TreeConfig, inference: TreeInferenceProblem, model: TreeModels
) -> pd.DataFrame:
    draws = sample_states(inference, model, config.tree.samples, np.random.default_rng(config.seed))
    names = [f"sample_{run + 1}" for run in range(len(draws))]
    return spec.places()[["id"]].join(pd.DataFrame(draws.T + 1, columns=names))
