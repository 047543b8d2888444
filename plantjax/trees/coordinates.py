"""A tree model as a `Space` and a likelihood, on which any method with gradients can work.

A space has box bounds only. So each table of probabilities is cut into shares by stick-breaking:
an entry's share is its part of what the entries before it have left. The prior Beta(1, n) on a
share with n entries after it makes all tables equally likely. Whole numbers, such as a count's
shift, stay where EM put them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from plantjax.core.parameter_ids import ParameterId
from plantjax.core.space import Coordinate, Space
from plantjax.trees import recursion
from plantjax.trees.decoding import Decoded
from plantjax.trees.emissions import MIN_PROBABILITY, CategoricalEmission
from plantjax.trees.forest import LATERAL, ROOT, SUCCESSOR
from plantjax.trees.model import ForestData, TreeInferenceProblem, TreeModels

LEAST_VERTICES = 1e-3
"""An expected number of vertices below which nothing is known of a row or a distribution."""


class ReportedParameter(NamedTuple):
    """A parameter as it is reported, such as `lateral[1,3]` or `internodes.mean[2]`."""

    name: str
    places: np.ndarray  # where it stands in the flattened model; a shared one has several
    lower: float = 0.0
    upper: float = 1.0
    prior: str = ""


class ParameterGroup(NamedTuple):
    """A table of probabilities, or one number alone."""

    members: list[ReportedParameter]
    is_table: bool
    informed: bool

    @property
    def dof(self) -> int:
        return len(self.members) - self.is_table


def groups_of(
    inference: TreeInferenceProblem, model: TreeModels, decoded: Decoded | None = None
) -> list[ParameterGroup]:
    """Every real parameter of a model. Those of which the decoding has no data are not informed."""
    places = unflattened(model, np.arange(len(flattened(model))))
    states = range(model.states)
    counts = decoded.transitions.sum(2) if decoded else np.ones((3, model.states))
    weights = decoded.probabilities if decoded else np.ones((len(inference.forest), model.states))
    at, allowed = places.matrices[..., 0], inference.allowed(model.states)
    groups = [
        ParameterGroup(
            [ReportedParameter(f"initial[{j + 1}]", at[ROOT, :, j]) for j in states], True, True
        )
    ]
    kinds = {"successor": [SUCCESSOR], "lateral": [LATERAL]}
    if inference.shared:
        kinds = {"transition": [SUCCESSOR, LATERAL]}
    for kind, edges in kinds.items():
        for i in states:
            targets = np.flatnonzero(allowed[SUCCESSOR, i])
            row = [ReportedParameter(f"{kind}[{i + 1},{j + 1}]", at[edges, i, j]) for j in targets]
            groups.append(ParameterGroup(row, True, bool(counts[edges, i].sum() > LEAST_VERTICES)))
    for j, (name, law, column) in enumerate(
        zip(inference.names, inference.laws, inference.columns, strict=True)
    ):
        measured = ~np.isnan(inference.values[:, j]) @ weights > LEAST_VERTICES
        for k in states:
            where = {
                key: np.array(value)[..., None] for key, value in places.emission_of(j, k).items()
            }
            if isinstance(law, CategoricalEmission):
                entries = zip(law.categories, where["probabilities"], strict=True)
                row = [
                    ReportedParameter(f"{name}.probability[{k + 1},{c}]", place)
                    for c, place in entries
                ]
                groups.append(ParameterGroup(row, True, measured[k]))
            for key, *about in law.free(model.emission_of(j, k), column):
                quantity = ReportedParameter(f"{name}.{key}[{k + 1}]", where[key], *about)  # type: ignore[arg-type]
                groups.append(ParameterGroup([quantity], False, measured[k]))
    return groups


def parameter_count(inference: TreeInferenceProblem, model: TreeModels, decoded: Decoded) -> int:
    """For BIC. A row of transitions counts even if it is empty, unless its whole matrix is."""
    whole = (
        law.chosen(model.emission_of(j, k))
        for j, law in enumerate(inference.laws)
        for k in range(model.states)
    )
    counted = inference.sharing(inference.shared or not inference.forest.has_both_edges)
    return sum(group.dof for group in groups_of(counted, model, decoded)) + sum(whole)


def flattened(model: TreeModels) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(model)])


def unflattened(like: TreeModels, flat: Any) -> TreeModels:
    leaves = jax.tree.leaves(like)
    ends = zip(leaves, np.cumsum([leaf.size for leaf in leaves]), strict=True)
    parts = (flat[end - leaf.size : end].reshape(leaf.shape) for leaf, end in ends)
    return jax.tree.unflatten(jax.tree.structure(like), parts)


class CoordinateMap(NamedTuple):
    """How a vector of coordinates becomes a model."""

    template: TreeModels
    shares: np.ndarray  # [tables, entries]: a coordinate; −1 for the last entry, −2 for padding
    source: np.ndarray  # for each number of the model: its place in (template, tables, coordinates)

    def flat(self, values: Any) -> Any:
        """The flattened model, from a NumPy or a JAX vector."""
        xp = values.__array_namespace__()
        share = xp.concatenate([values, xp.array([0.0, 1.0])])[self.shares]
        rest = xp.log1p(-xp.minimum(share[:, :-1], 1 - 1e-16)).cumsum(1)
        tables = xp.maximum(share * xp.exp(xp.pad(rest, ((0, 0), (1, 0)))), MIN_PROBABILITY)
        fixed = (leaf.ravel() for leaf in jax.tree.leaves(self.template))
        return xp.concatenate([*fixed, tables.ravel(), values])[self.source]

    def model(self, values: Any) -> TreeModels:
        return unflattened(self.template, self.flat(values))


def model_log_likelihood(data: ForestData, model: TreeModels) -> Array:
    """The log-likelihood of one model, differentiable in all of its real parameters."""
    possible = model.matrices > 0
    logs = jnp.where(possible, jnp.log(jnp.where(possible, model.matrices, 1)), -jnp.inf)
    return recursion.log_likelihood(logs, data.log_emissions(model), data.schedule, data.ordered)[0]


def _likelihood(data: ForestData, layout: CoordinateMap, unit: Any, values: Array) -> Array:
    return model_log_likelihood(data, layout.model(values))


@dataclasses.dataclass(frozen=True, eq=False)
class TreeCoordinates:
    """Coordinates around a model. The whole forest is one unit."""

    coordinates: list[Coordinate]  # their starts are the model's own values
    priors: list[str]
    layout: CoordinateMap
    likelihood: Any  # likelihood(unit, values)

    @classmethod
    def of(
        cls, inference: TreeInferenceProblem, model: TreeModels, groups: Sequence[ParameterGroup]
    ) -> Self:
        """The parameters in `groups` are free, and the others stay at the model's values."""
        flat = flattened(model)
        tables = [group.members for group in groups if group.is_table]
        shares = np.full((len(tables), max(map(len, tables))), -2)
        source = np.arange(len(flat))
        coordinates: list[Coordinate] = []
        priors: list[str] = []

        def add(name: str, start: float, lower: float, upper: float, prior: str) -> int:
            start = float(np.clip(start, lower, upper))
            coordinates.append(Coordinate(ParameterId.parse(name), start, lower, upper))
            priors.append(prior)
            return len(coordinates) - 1

        rows = iter(range(len(tables)))
        for members, is_table, _ in groups:
            if not is_table:
                name, places, lower, upper, prior = members[0]
                source[places] = (
                    len(flat) + shares.size + add(name, flat[places[0]], lower, upper, prior)
                )
                continue
            # With the largest entry last, no share is 1 and none is a share of nothing.
            row, members = next(rows), sorted(members, key=lambda member: flat[member.places[0]])
            probabilities = flat[[member.places[0] for member in members]]
            starts = probabilities / probabilities[::-1].cumsum()[::-1]
            for place, member in enumerate(members):
                after = len(members) - place - 1
                prior = f"beta(1, {after})"
                shares[row, place] = add(member.name, starts[place], 0, 1, prior) if after else -1
                source[member.places] = len(flat) + row * shares.shape[1] + place
        layout = CoordinateMap(template=model, shares=shares, source=source)
        return cls(
            coordinates=coordinates,
            priors=priors,
            layout=layout,
            likelihood=jax.tree_util.Partial(_likelihood, inference.merged, layout),
        )

    def space(self, margin: float, size: int = 0) -> Space:
        """The space, with starts kept this far inside their bounds, padded to `size` if given."""

        def inside(c: Coordinate) -> Coordinate:
            gap = margin * (c.upper - c.lower if math.isfinite(c.upper) else abs(c.lower) or 1)
            low = c.lower + gap if math.isfinite(c.lower) else c.lower
            high = c.upper - gap if math.isfinite(c.upper) else c.upper
            return c._replace(start=min(max(c.start, low), high))

        unused = [Coordinate(ParameterId(""), 0.5, 0, 1)] * (size - len(self.coordinates))
        coordinates = [*map(inside, self.coordinates), *unused]
        return Space.of(coordinates, np.arange(len(coordinates), dtype=np.int32)[None])
