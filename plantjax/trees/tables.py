"""The tables of a tree's result."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr

from plantjax.trees import layout
from plantjax.trees.decoding import Decoded, log_densities
from plantjax.trees.emissions import (
    CategoricalEmission,
    ContinuousEmission,
    GammaEmission,
    LognormalEmission,
)
from plantjax.trees.files.mtg_writing import write_mtg
from plantjax.trees.files.plants import Plants
from plantjax.trees.model import TreeInferenceProblem, TreeModels
from plantjax.trees.specification import TreeSpecification
from plantjax.trees.zones import ruptures, zones

DRAWN_TREES = 24
DRAWN_SEGMENTS = 10_000  # of one tree, from its base
_GRID, _BINS = 2048, 32


def states_table(
    spec: TreeSpecification, states: np.ndarray, decoded: Decoded | None
) -> pd.DataFrame:
    forest, places = spec.inference.forest, spec.places()
    columns = {"id": places.pop("id"), "state": states + 1, "zone": zones(forest, states) + 1}
    if decoded:
        columns |= {f"probability_{k + 1}": p for k, p in enumerate(decoded.probabilities.T)}
        columns["entropy"] = entr(decoded.probabilities).sum(1)
        columns["conditional_entropy"] = decoded.entropy
    columns |= {
        "rupture": ruptures(forest, states),
        "tree": forest.groups() + 1,
        "depth": forest.depth,
    }
    return pd.DataFrame(columns).join(places)


def zones_table(spec: TreeSpecification, states: np.ndarray) -> pd.DataFrame:
    """Each zone, with the vertex at its base and the edge by which that is borne."""
    forest = spec.inference.forest
    zone = zones(forest, states)
    bases = np.flatnonzero((forest.parent < 0) | ruptures(forest, states))
    bases = bases[np.argsort(zone[bases])]
    return pd.DataFrame(
        {
            "zone": zone[bases] + 1,
            "state": states[bases] + 1,
            "size": np.bincount(zone),
            "tree": forest.groups()[bases] + 1,
            "base": spec.places()["id"].array[bases],
            "edge": np.array(["successor", "lateral", "root"])[forest.edge[bases]],
        }
    )


def laws_table(
    inference: TreeInferenceProblem, model: TreeModels, decoded: Decoded
) -> pd.DataFrame:
    """For bins of each attribute, how many vertices each state has there, and should have."""
    parts = []
    for j, (name, law) in enumerate(zip(inference.names, inference.laws, strict=True)):
        known = ~np.isnan(inference.values[:, j])
        if not known.any():
            continue
        values, weights = inference.values[known, j], decoded.probabilities[known]
        low, high = values.min(), values.max()
        if isinstance(law, ContinuousEmission):
            spaced: Any = (
                np.geomspace if isinstance(law, LognormalEmission | GammaEmission) else np.linspace
            )
            fine = spaced(low, high + 1e-6 * abs(high) + 1e-99, _GRID + 1)
            grid, mass, edges = (fine[1:] + fine[:-1]) / 2, np.diff(fine), fine[:: _GRID // _BINS]
        else:
            spacing = np.ceil((high - low + 1) / _GRID)
            grid = low + spacing * np.arange(_GRID)
            width = (
                1
                if isinstance(law, CategoricalEmission)
                else np.ceil((high - low + 1) / spacing / 100)
            )
            edges = np.arange(low, high + spacing * width + 1, spacing * width) - 0.5
            grid, mass = np.minimum(grid, high), spacing * (grid <= high)
        probabilities = mass[:, None] * np.exp(log_densities(inference, model, j, grid))
        centres = (edges[1:] + edges[:-1]) / 2
        labels = (
            np.array(law.categories)[centres.astype(int)]
            if isinstance(law, CategoricalEmission)
            else ""
        )
        for k in range(model.states):
            bins = {"attribute": name, "state": k + 1, "lower": edges[:-1], "upper": edges[1:]}
            observed = np.histogram(values, edges, weights=weights[:, k])[0]
            fitted = np.histogram(grid, edges, weights=probabilities[:, k])[0] * weights[:, k].sum()
            parts.append(
                pd.DataFrame(bins | {"category": labels, "observed": observed, "fitted": fitted})
            )
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame({"attribute": []})


def drawing_table(spec: TreeSpecification, states: np.ndarray) -> pd.DataFrame:
    """Line segments for the largest trees, each with the state of its vertex."""
    forest = spec.inference.forest
    trees = forest.groups()
    largest = np.argsort(-np.bincount(trees), kind="stable")[:DRAWN_TREES]
    parts, before = [], 0
    for _, plants, rows in spec.chosen():
        points, scale = _points(plants, plants.scale[rows[0]])
        vertex = np.full(len(plants.scale) + 1, -1)
        vertex[rows] = before + np.arange(len(rows))
        vertex = vertex[plants.owners(plants.scale[rows[0]])]
        order = plants.forest.order
        order = order[vertex[order] >= 0]
        for tree in np.intersect1d(largest, trees[vertex[rows]]):
            inside = order[trees[vertex[order]] == tree]
            drawn = inside[plants.scale[inside] == scale][:DRAWN_SEGMENTS]
            measured = (~np.isnan(points[drawn]).any(1)).sum() > 1
            if measured:
                segments = layout.from_points(plants.forest.part(drawn), points[drawn])
            else:
                drawn = inside[plants.scale[inside] == plants.scale[rows[0]]][:DRAWN_SEGMENTS]
                segments = layout.sketched(plants.forest.part(drawn))
            ends = pd.DataFrame(segments.round(4), columns=["x0", "y0", "x1", "y1"])
            parts.append(
                ends.assign(tree=tree + 1, state=states[vertex[drawn]] + 1, measured=measured)
            )
        before += len(rows)
    return pd.concat(parts).dropna().reset_index(drop=True)


def labelled_mtg(spec: TreeSpecification, states: np.ndarray, file: str) -> str:
    """One of the MTG files, with each vertex's `hidden_state` and `hidden_zone`."""
    chosen, before = spec.chosen(), 0
    for name, plants, rows in chosen:
        if name == file and plants.mtg:
            labels = {"hidden_state": states, "hidden_zone": zones(spec.inference.forest, states)}
            entities, own = (rows + 1).tolist(), slice(before, before + len(rows))
            added = {
                k: dict(zip(entities, (v[own] + 1).tolist(), strict=True))
                for k, v in labels.items()
            }
            return write_mtg(plants.mtg, added)
        before += len(rows)
    raise KeyError(file)


def _points(plants: Plants, scale: int) -> tuple[np.ndarray, int]:
    """The entities' coordinates, and the scale, this one or finer, at which most have them."""
    table, points = plants.table, np.full((len(plants.scale), 3), np.nan)
    for axis, name in enumerate("xyz"):
        if columns := [column for column in table.header if column.lower() in (name, 2 * name)]:
            cells = pd.Series(table.text(columns[0]), dtype="str").str.replace(",", ".")
            points[:, axis] = pd.to_numeric(cells, errors="coerce")
    points[~np.isfinite(points)] = np.nan
    placed = np.bincount(plants.scale, ~np.isnan(points).any(1))
    return points, scale + int(placed[scale:].argmax())
