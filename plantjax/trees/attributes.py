"""A vertex's attributes: read from the file or derived from its components, and checked."""

import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from plantjax.core.exceptions import unknown
from plantjax.problem.config import ConfigError
from plantjax.readers.spelling import MISSING_CODES
from plantjax.trees import counts, emissions
from plantjax.trees.config import COUNT_LAWS, Attribute
from plantjax.trees.files.plants import Plants

MAX_CATEGORIES = 200
MAX_COUNT = 10**9
MAX_SIZE = 1e100

_TRUTHS = {"true": 1, "yes": 1, "y": 1, "false": 0, "no": 0, "n": 0}


def read_attribute(
    name: str, entry: Attribute, plants: Plants, scale: int, notes: list[str]
) -> np.ndarray:
    """One file's values at a scale: numbers, or text for categories. A missing one is NaN."""
    key, at = f"tree.attributes.{name}", plants.scale == scale
    owner = plants.owners(scale)
    inside = (owner >= 0) & ~at

    def total(chosen: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(owner[chosen], weights, len(owner)).astype(float)

    if entry.own_class:
        values = _among(entry.own_class, plants, at, key).astype(float)
    elif classes := entry.count or entry.has:
        values = total(_among(classes, plants, inside, key))
        values = np.minimum(values, 1) if entry.has else values
    elif feature := entry.sum or entry.mean:
        parts = _feature(feature, entry, plants, _among(entry.of, plants, inside, key), key, notes)
        known = ~np.isnan(parts)
        values, terms = total(known, parts[known]), total(known)
        values = np.where(terms > 0, values / (np.maximum(terms, 1) if entry.mean else 1), np.nan)
    else:
        values = _feature(entry.source or name, entry, plants, at, key, notes)
    if entry.is_from_classes:
        values[np.isin(values, entry.missing_numbers)] = np.nan
    if entry.law == "categorical":
        return np.array([v if isinstance(v, str) else _spelled(v) for v in values[at]], object)
    _check(name, entry, plants, np.where(at, values, np.nan))
    return values[at]


def check_one_unit(name: str, entry: Attribute, files: Iterable[Plants]) -> None:
    """Values are taken as they are written, so files that state a unit must state the same."""
    if entry.is_from_classes:
        return
    feature = entry.sum or entry.mean or entry.source or name
    stated = {
        unit: table.source
        for table in (plants.table for plants in files)
        if (column := table.find(feature)) and (unit := table.unit_of(column))
    }
    if len(stated) > 1:
        found = " and ".join(f"in {unit} in {source}" for unit, source in stated.items())
        cause = f"{feature} is {found}; convert the values to one unit, and write it alike"
        raise ConfigError(f"tree.attributes.{name}", cause)


def with_law(
    name: str, entry: Attribute, values: np.ndarray
) -> tuple[emissions.Emission, np.ndarray]:
    """The attribute's distribution, and its values as that distribution takes them."""
    shift = entry.shift or 0
    if entry.law != "categorical":
        known: list[emissions.Emission] = [
            emissions.BernoulliEmission(),
            emissions.NormalEmission(),
            emissions.LognormalEmission(),
            emissions.GammaEmission(),
            counts.PoissonEmission(shift),
            counts.NegativeBinomialEmission(shift),
            counts.BinomialEmission(shift, entry.trials),
            counts.BestCountEmission(shift),
        ]
        return next(law for law in known if law.name == entry.law_name), values
    distinct = pd.Series(pd.unique(values), dtype=object).dropna()
    if len(distinct) > MAX_CATEGORIES:
        raise ConfigError(
            f"tree.attributes.{name}",
            f"{len(distinct):,} categories are over the limit of {MAX_CATEGORIES}; "
            "choose a law for numbers",
        )
    if entry.letter_case != "keep":
        _refuse_lookalikes(name, distinct)
    numbers = pd.to_numeric(distinct, errors="coerce").fillna(np.inf)
    categories = tuple(text for _, text in sorted(zip(numbers, distinct, strict=True)))
    return emissions.CategoricalEmission(categories), positions(values, categories)


def positions(values: np.ndarray, categories: Sequence[str]) -> np.ndarray:
    """Where each value stands among the categories, or NaN."""
    place = pd.Index(list(categories), dtype="object").get_indexer(pd.Index(values, dtype="object"))
    return np.where(place < 0, np.nan, place)


def _refuse_lookalikes(name: str, categories: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for text in categories:
        first = seen.setdefault(unicodedata.normalize("NFKC", text).lower().rstrip("."), text)
        if first != text:
            cure = (
                'set letter_case = "ignore"'
                if first.lower() == text.lower()
                else "spell them alike"
            )
            raise ConfigError(
                f"tree.attributes.{name}",
                f"{first[:40]!r} and {text[:40]!r} look alike. If they are one category, {cure}; "
                'if they are two, set letter_case = "keep" for this attribute',
            )


def _spelled(number: float) -> str | float:
    return np.nan if np.isnan(number) else f"{number:.15g}"


def _among(classes: list[str] | None, plants: Plants, where: np.ndarray, key: str) -> np.ndarray:
    """Which entities, of those in question, are of these classes."""
    if classes is None:
        return where
    present = set(plants.classes[where]) - {""}
    if plants.mtg:  # a class may be declared and not occur
        scales = set(plants.scale[where])
        present |= {
            row[0]
            for row in plants.mtg.header["CLASSES"]
            if row[0] != "$" and int(row[1]) in scales
        }
    if not present:
        lack = "no finer scale" if plants.mtg or not where.any() else "no column named class"
        raise ConfigError(key, f"{plants.table.source} has {lack}")
    for name in classes:
        if name not in present:
            listed = ", ".join(sorted(present)[:30])
            raise ConfigError(
                key, f"in {plants.table.source} the classes here are {listed}, not {name!r}"
            )
    return where & pd.Index(plants.classes).isin(classes)


def _feature(
    name: str, entry: Attribute, plants: Plants, where: np.ndarray, key: str, notes: list[str]
) -> np.ndarray:
    """A feature of the entities in question, and NaN for the others."""
    if not (column := plants.table.find(name)):
        raise ConfigError(
            key, f"{plants.table.source}: {unknown('feature', name, plants.table.header)}"
        )
    is_text = entry.law == "categorical" and not (entry.sum or entry.mean)
    filled = plants.table.filled(column)
    if is_text:  # "none" is a missing number, but a category like any other
        filled |= plants.table.cells(column).where(lambda text: text.lower() == "none")
    if filled.any() and not filled[where].any():
        raise ConfigError(
            key,
            f"{plants.table.source} gives {column} only at scale {plants.scale[filled][0]}; use "
            "`sum` or `mean` for a feature of the components, and `from` for the vertex's own",
        )
    marks = [mark if isinstance(mark, str) else _spelled(mark) for mark in entry.missing]
    where = where & filled & ~pd.Index(plants.table.text(column)).isin(marks)
    table = plants.table.take(where)
    texts = pd.Series(table.text(column), dtype=object)
    values = np.full(len(where), np.nan, object if is_text else float)
    if is_text:  # 2 and 2.0 are one category
        texts = texts.str.lower() if entry.letter_case == "ignore" else texts
        values[where] = texts.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
    elif entry.law_name == "bernoulli" and (words := texts.str.lower()).isin(_TRUTHS).all():
        values[where] = words.map(_TRUTHS)
    else:
        numbers = table.numbers(column)
        if (coded := np.isin(numbers, MISSING_CODES)).any():
            notes.append(
                f"In {table.source}, {numbers[coded][0]:g} under {column} was read as missing."
            )
        declared = np.isin(numbers, entry.missing_numbers)
        values[where] = np.where(coded | declared, np.nan, numbers)
    return values


def _check(name: str, entry: Attribute, plants: Plants, values: np.ndarray) -> None:
    law, shift = entry.law_name, entry.shift or 0
    if law in COUNT_LAWS:
        most = shift + (entry.trials or MAX_COUNT)
        allowed = (values >= shift) & (values <= most) & (values % 1 == 0)
        needs = f"whole numbers from {shift:,} to {most:,}"
    elif law == "bernoulli":
        allowed, needs = np.isin(values, [0, 1]), "0 or 1"
    elif law == "normal":
        allowed, needs = abs(values) < MAX_SIZE, f"numbers below {MAX_SIZE:g} in size"
    else:
        allowed = (values > 1 / MAX_SIZE) & (values < MAX_SIZE)
        needs = f"numbers above 0 (and below {MAX_SIZE:g})"
    plants.table.refuse(
        ~allowed & ~np.isnan(values),
        lambda row: (
            f"{name} is {values[row]:g}, but its {law} law takes {needs}; "
            "if this marks a value that was not measured, list it under `missing`"
        ),
    )
