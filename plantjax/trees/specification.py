"""A tree config with its files read: the forest at one scale, and its attributes."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError, unknown
from plantjax.core.priors import Prior
from plantjax.problem.config import ConfigError, DataConfig
from plantjax.problem.config_parsing import error_context, parse_as, read_toml
from plantjax.problem.sources import Sources
from plantjax.trees.attributes import check_one_unit, read_attribute, with_law
from plantjax.trees.config import TreeConfig
from plantjax.trees.emissions import CategoricalEmission, Emission
from plantjax.trees.files.plants import TREE_COLUMNS, Plants, from_table, read_plants
from plantjax.trees.forest import Forest
from plantjax.trees.model import TreeInferenceProblem

MAX_CELLS = 50_000_000
"""Vertices × states, and vertices × samples."""


@dataclasses.dataclass(frozen=True, eq=False)
class TreeSpecification:
    """Vertices are in the order of the files, and of each file's lines."""

    config: TreeConfig
    files: dict[str, Plants]
    scale: int
    inference: TreeInferenceProblem
    notes: list[str]
    checksums: dict[str, str]

    @classmethod
    def load(cls, path: Path) -> Self:
        given = read_toml(path)
        with error_context(path):
            return cls.read(parse_as(TreeConfig, given), path.parent, {})

    @classmethod
    def read(cls, config: TreeConfig, folder: Path, frames: Mapping[str, pd.DataFrame]) -> Self:
        data, tree = config.data, config.tree
        if len(set(data.trees)) < len(data.trees):
            raise ConfigError("data.trees", "a file is listed twice")
        if taken := [name for name in tree.attributes if name.lower() in TREE_COLUMNS]:
            raise ConfigError(f"tree.attributes.{taken[0]}", "choose another name, and use `from`")
        sources = Sources(DataConfig(decimal=data.decimal), folder, frames)
        files = {
            name: from_table(sources.table(name))
            if name in frames
            else read_plants(name, sources, data.decimal)
            for name in data.trees
        }
        scale = _scale(data.scale, files)
        forest = _joined(files, scale)
        if len(forest) * max(*tree.states, tree.samples) > MAX_CELLS:
            cause = f"times the states or the samples is over the limit of {MAX_CELLS:,}"
            raise ConfigError("tree", f"{len(forest):,} vertices {cause}")
        notes: list[str] = []
        laws, columns = [], []
        for name, entry in tree.attributes.items():
            check_one_unit(name, entry, files.values())
            parts = [
                read_attribute(name, entry, plants, _scale_in(plants, scale), notes)
                for plants in files.values()
            ]
            law, values = with_law(name, entry, np.concatenate(parts))
            laws.append(law)
            columns.append(values)
        shared = tree.transitions == "shared"
        values = np.stack(columns, axis=1)
        inference = TreeInferenceProblem(
            forest=forest,
            values=values,
            names=tuple(tree.attributes),
            laws=tuple(laws),
            shared=shared,
            ordered=tree.ordered,
        )
        _check_priors(config, inference)
        return cls(
            config=config,
            files=files,
            scale=scale,
            inference=inference,
            notes=notes,
            checksums=sources.checksums,
        )

    @property
    def warnings(self) -> list[str]:
        return [text for plants in self.files.values() for text in plants.warnings()]

    def chosen(self) -> list[tuple[str, Plants, np.ndarray]]:
        """Each file's name, its plants, and which of their entities are vertices."""
        return [
            (name, plants, np.flatnonzero(plants.scale == _scale_in(plants, self.scale)))
            for name, plants in self.files.items()
        ]

    def places(self) -> pd.DataFrame:
        """Each vertex's id, and where it is written. With several files, an id begins with one."""
        parts = []
        for name, plants, rows in self.chosen():
            ids = plants.ids[rows]
            part = {"id": [f"{name}:{own}" for own in ids] if len(self.files) > 1 else ids}
            if plants.mtg:
                entities = (plants.mtg.entities[row + 1] for row in rows)
                part["label"] = [entity.kind + entity.number for entity in entities]
                part["line"] = plants.table.rows[rows]
            parts.append(pd.DataFrame(part))
        table = pd.concat(parts, ignore_index=True)
        return table.fillna({"label": ""}) if "label" in table else table

    def vertices(self, inference: TreeInferenceProblem) -> pd.DataFrame:
        """The forest with a problem's attributes, as a table that a config can read."""
        ids = self.places()["id"].astype("str")
        parent, edge = inference.forest.parent, np.array(["<", "+", ""])[inference.forest.edge]
        table = pd.DataFrame(
            {"id": ids, "parent": np.where(parent < 0, "", ids[parent % len(ids)])}
        )
        columns = zip(inference.names, inference.laws, inference.values.T, strict=True)
        attributes = {name: _shown(law, column) for name, law, column in columns}
        return table.assign(edge=edge, **attributes).astype({"parent": "str"})

    def description(self) -> dict[str, Any]:
        """What `inspect` shows."""
        inference = self.inference
        attributes = list(map(_described, inference.names, inference.laws, inference.values.T))
        successors, laterals, roots = np.bincount(inference.forest.edge, minlength=3).tolist()
        shape = {
            "trees": roots,
            "vertices": len(inference.forest),
            "successor": successors,
            "lateral": laterals,
        }
        return {"kind": "config", "model": self.config.model, "scale": self.scale, **shape} | {
            "attributes": attributes,
            "notes": self.warnings + self.notes,
        }


def _check_priors(config: TreeConfig, inference: TreeInferenceProblem) -> None:
    """A prior is for a distribution's parameter in every state, or in one, as in `length.sd[2]`."""
    plain = [
        f"{n}.{key}"
        for n, law in zip(inference.names, inference.laws, strict=True)
        for key in law.real
    ]
    known = plain + [f"{name}[{k + 1}]" for name in plain for k in range(max(config.tree.states))]
    for name, entry in config.parameters.items():
        if name not in known:
            raise ConfigError("parameters", unknown("parameter", name, plain))
        try:
            Prior.parse(entry.prior)
        except InputError as error:
            raise ConfigError(f"parameters.{name}", str(error)) from None


def _described(name: str, law: Emission, column: np.ndarray) -> dict[str, Any]:
    known = column[~np.isnan(column)].tolist()
    about = {"attribute": name, "law": law.name, "values": len(known), "distinct": len(set(known))}
    if isinstance(law, CategoricalEmission) or not known:
        return about
    return about | {"min": min(known), "max": max(known)}


def _shown(law: Emission, column: np.ndarray) -> Any:
    if isinstance(law, CategoricalEmission):
        names = np.array([*law.categories, ""], object)
        return pd.array(names[np.nan_to_num(column, nan=-1).astype(int)], "str")
    return column


def _scale(given: int | None, files: Mapping[str, Plants]) -> int:
    """The scale that the config gives, or else the only one that has links."""
    mtgs = [plants for plants in files.values() if plants.mtg]
    linked = {int(s) for plants in mtgs for s in np.unique(plants.scale[plants.forest.parent >= 0])}
    for plants in mtgs:
        if len(linked) != 1 if given is None else given > plants.scale.max():
            scales = plants.counts().items()
            offer = ", ".join(f"{s} ({c['vertices']:,} of {c['classes']})" for s, c in scales)
            raise ConfigError("data.scale", f"choose among those of {plants.table.source}: {offer}")
    return given or min(linked, default=1)


def _scale_in(plants: Plants, scale: int) -> int:
    return scale if plants.mtg else 1


def _joined(files: Mapping[str, Plants], scale: int) -> Forest:
    parents, laterals, before = [], [], 0
    for plants in files.values():
        at = plants.scale == _scale_in(plants, scale)
        parent = plants.forest.parent[at]
        parents.append(np.where(parent < 0, -1, before + at.cumsum()[parent] - 1))
        laterals.append(plants.forest.lateral[at])
        before += len(parent)
    return Forest(np.concatenate(parents), np.concatenate(laterals))
