"""A forest and the hidden Markov tree to fit to it, from a config or from Python."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import pandas as pd
from jax import Array
from jax.typing import ArrayLike

from plantjax import methods
from plantjax.core.exceptions import InputError, unknown
from plantjax.problem.config import TREE_MODEL
from plantjax.problem.config_parsing import error_context, given_keys, parse_as
from plantjax.problem.problem import TableLike, table_name
from plantjax.results.result import Result
from plantjax.ssm.inference_problem import Progress
from plantjax.trees import commands
from plantjax.trees.config import TreeConfig
from plantjax.trees.coordinates import model_log_likelihood
from plantjax.trees.forest import ROOT
from plantjax.trees.model import TreeModels
from plantjax.trees.specification import TreeSpecification
from plantjax.trees.zones import EDGES


class TreeProblem:
    """Trees with their attributes, checked and ready for `fit`, `filter` and `simulate`.

    The arguments are the config's keys. `trees` is a path, a DataFrame with the columns id, parent
    and edge, or a list of those. The other keywords are those of [tree], such as `states`.
    """

    def __init__(
        self,
        trees: TableLike | Sequence[TableLike],
        attributes: Mapping[str, Any],
        *,
        scale: int | None = None,
        decimal: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        seed: int = 0,
        **tree: Any,
    ) -> None:
        frames: dict[str, pd.DataFrame] = {}
        if isinstance(trees, list | tuple):
            names = [table_name(table, f"trees[{i}]", frames) for i, table in enumerate(trees)]
        else:
            names = [table_name(trees, "trees", frames)]
        data = given_keys(trees=names, scale=scale, decimal=decimal)
        sections = given_keys(
            data=data, tree={"attributes": attributes, **tree}, parameters=parameters
        )
        with error_context(None):
            config = parse_as(TreeConfig, {"model": TREE_MODEL, "seed": seed} | sections)
            self._adopt(TreeSpecification.read(config, Path(), frames))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        problem = cls.__new__(cls)
        problem._adopt(TreeSpecification.load(Path(path)))
        return problem

    def _adopt(self, spec: TreeSpecification) -> None:
        self._spec = spec
        self.inference = spec.inference
        self.config = spec.config

    @cached_property
    def vertices(self) -> pd.DataFrame:
        """One row for each vertex: id, parent, edge and the attributes, derived ones included."""
        return self._spec.vertices(self.inference)

    def log_likelihood(
        self, model: commands.Start, values: Mapping[str, ArrayLike] | None = None
    ) -> Array:
        """The log density of the attributes under a model, with some of its arrays replaced.

        `values` may hold `initial`, `successor`, `lateral`, and an emission parameter for each
        state, such as `length.sd`. It works under jit, vmap and grad.
        """
        inference, base, _ = commands.with_saved_model(self._spec, model)
        arrays: dict[str, Any] = {kind: base.matrices[edge, ..., 0] for kind, edge in EDGES.items()}
        arrays["initial"] = base.matrices[ROOT, 0, :, 0]
        for name, law in zip(inference.names, base.emissions, strict=True):
            arrays |= {f"{name}.{key}": array[..., 0].T for key, array in law.items()}
        data = inference.merged
        for name, value in (values or {}).items():
            if name not in arrays:
                raise InputError(unknown("parameter", name, arrays))
            if jnp.shape(value := jnp.asarray(value, float)) != arrays[name].shape:
                raise InputError(f"{name} should have the shape {arrays[name].shape}")
            arrays[name] = value
        initial = jnp.broadcast_to(arrays["initial"], (base.states,) * 2)
        emissions = tuple(
            {key: arrays[f"{name}.{key}"].T[..., None] for key in law}
            for name, law in zip(inference.names, base.emissions, strict=True)
        )
        matrices = jnp.stack([*(arrays[kind] for kind in EDGES), initial])[..., None]
        return model_log_likelihood(data, TreeModels(matrices, emissions))

    def __repr__(self) -> str:
        about = self._spec.description()
        shape = f"{about['vertices']:,} vertices in {about['trees']:,} trees"
        return f"<TreeProblem: {shape}; {', '.join(self.inference.names)}>"


def run_trees(
    problem: object,
    command: str,
    seed: int | None,
    start: commands.Start,
    progress: Progress,
    **options: Any,
) -> Result:
    """What `fit`, `filter` and `simulate` do with anything that is not a `Problem`."""
    if not isinstance(problem, TreeProblem):
        raise InputError(f"{command} takes a Problem, from pj.load(config) or pj.Problem(model, …)")
    settings = json.loads(problem.config.model_dump_json(by_alias=True, exclude_unset=True))
    options = given_keys(**options)
    if command == "fit":
        settings["fit"] = settings.get("fit", {}) | options
    elif options:
        raise InputError(f"with trees, {command} has no option `{next(iter(options))}`")
    with error_context(None):
        config = parse_as(TreeConfig, settings | given_keys(seed=seed))
    method = methods.named("trees", name := config.fit.method)
    for key, value in options.items():
        if value and key != "method" and not method.takes(key):
            raise InputError(f"with trees, the method {name!r} has no option `{key}`")
    return commands.COMMANDS[command](problem._spec, config, start, progress)
