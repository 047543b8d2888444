"""A saved fit as a prior: draws of its parameters, and the observations that they rest on.

Filters, samplers, forecasts, hindcasts and simulations all take a saved fit through this object.

1. Match each coordinate with one of the fit's estimates, by name.
2. If the fit is a sampler's, draw whole rows of its posterior draws.
3. If not, draw normals with the correlations of its `covariance` table (a Gaussian copula), and
   map them so that each parameter has the fit's estimate as its median, and the fit's interval.
4. Draw a coordinate with no match from the config's prior, unless it is held at a value.
5. Draw the random effects of levels, given all that: see `effects`.

The fit's table `informed` lists the observations that it rests on, so that none is used twice.
"""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from plantjax.bayes.prior import PriorDraws
from plantjax.core.exceptions import listed
from plantjax.core.parameter_ids import ParameterId, Role
from plantjax.core.population import UNIT
from plantjax.core.space import Space
from plantjax.filters.new_levels import grouping_of, varying_by_level
from plantjax.filters.priors import from_prior, generator, has_prior, part_of, stratified_normals
from plantjax.filters.status import Status, Statuses
from plantjax.problem.config import Varying
from plantjax.problem.fitted_tables import with_fitted_tables
from plantjax.problem.groups import copied
from plantjax.problem.parameters import choose_shared
from plantjax.problem.problem import Problem
from plantjax.problem.specification import Specification
from plantjax.results.report import words
from plantjax.results.result import Result
from plantjax.ssm.dataset import check_size
from plantjax.workflows.saved_fit.correlations import Correlations
from plantjax.workflows.saved_fit.effects import KnownEffects
from plantjax.workflows.saved_fit.quantiles import through_intervals

_NO_FIT = "The saved fit has no estimate of {name} {{where}}"


@dataclasses.dataclass(frozen=True, eq=False)
class PriorFromFit:
    """The distribution of a space's coordinates: the fit's where it has one, else the config's."""

    space: Space
    result: Result | None = None
    held: np.ndarray | None = None  # a value for each coordinate that is not drawn, else NaN

    def holding(self, values: Mapping[str, float]) -> Self:
        """With these values for coordinates that the fit did not estimate.

        Any other that has neither an estimate nor a prior is held at its start.
        """
        held = [
            values.get(coordinate.name, np.nan if has_prior(coordinate) else coordinate.start)
            for coordinate in self.space.coordinates
        ]
        return dataclasses.replace(self, held=np.where(self.is_estimated, np.nan, held))

    @cached_property
    def sources(self) -> list[str | None]:
        """The result's name for each coordinate. A plain name serves all of its levels."""
        saved = estimated(self.result)
        options = ((c.name, c.id.wider.name, c.parameter) for c in self.space.coordinates)
        return [next((name for name in names if name in saved), None) for names in options]

    def draw(self, count: int, seed: int, places: np.ndarray | None = None) -> np.ndarray:
        """Equally likely rows of values, for all coordinates or for some.

        One with no estimate and no prior is refused, unless it is of one group among others that
        were fitted. Then it is NaN.
        """
        places = np.arange(len(self.space)) if places is None else places
        if not self.is_effect.any():
            return self._draw_parameters(count, seed, places)
        if (count, seed) not in self._joint_draws:
            # All at once, or a call for some units would lose what they share with the others.
            for key in list(self._joint_draws)[:-1]:
                del self._joint_draws[key]
            self._joint_draws[count, seed] = self._draw_with_effects(count, seed)
        return self._joint_draws[count, seed][:, places]

    def _draw_with_effects(self, count: int, seed: int) -> np.ndarray:
        check_size("draws × parameters and random effects", count, len(self.space))
        values = np.tile([coordinate.start for coordinate in self.space.coordinates], (count, 1))
        varying = varying_by_level(self.space)
        # With neither an estimate nor a prior, a population is taken as the config states it.
        is_stated = [
            (c.id.role is Role.POPULATION or c.parameter in varying) and not c.prior
            for c in self.space.coordinates
        ]
        follows = self.is_effect & np.array([name is None for name in self.sources])
        first = np.flatnonzero(~follows & (self.is_estimated | np.logical_not(is_stated)))
        values[:, first] = self._draw_parameters(count, seed, first)
        values[:, follows] = self.known_effects.draw(
            self.space, values, np.flatnonzero(follows), seed
        )
        return values

    def _draw_parameters(self, count: int, seed: int, places: np.ndarray) -> np.ndarray:
        values = np.full((len(places), count), np.nan)
        if self.held is not None:
            values[:] = self.held[places, None]
        from_fit = (self.is_drawn & self.is_estimated)[places]
        for row in np.flatnonzero((self.is_drawn & ~self.is_estimated)[places]):
            coordinate = self.space.coordinates[places[row]]
            if has_prior(coordinate) or coordinate.parameter not in self._fitted_per_group:
                values[row] = from_prior(coordinate, count, seed)
        places = places[from_fit]
        names = [str(self.sources[place]) for place in places]
        if names and self.result and (samples := self.result.samples) is not None:
            rows = np.resize(np.random.default_rng(seed).permutation(len(samples)), count)
            whole = np.column_stack([samples[name].to_numpy()[rows] for name in names])
            values[from_fit] = whole.clip(self.space.lower[places], self.space.upper[places]).T
        elif names:
            values[from_fit] = self._through_intervals(places, self._scores(names, count, seed)).T
        return values.T

    def posterior_draws(self, places: np.ndarray, group_of_coordinate: np.ndarray) -> PriorDraws:
        """A sampler's own draws of these coordinates, to which another sampler fits a density."""
        assert self.result is not None
        samples = self.result.samples
        assert samples is not None
        origins = [(group_of_coordinate[place], self.sources[place]) for place in places]
        uses = Counter(origins)
        random = np.random.default_rng(0)
        columns = []
        for group, source in origins:
            column = samples[source].to_numpy()
            # Levels that one saved value serves must stay free to differ.
            columns.append(random.permutation(column) if uses[group, source] > 1 else column)
        return PriorDraws(places=places, values=np.column_stack(columns))

    def informed(self, observations: pd.DataFrame) -> np.ndarray:
        """Which of these observations the result rests on, even if their unit has been renamed."""
        if self.result is None or "informed" not in self.result.tables:
            return np.zeros(len(observations), bool)
        old, new = _keyed(self.result.informed), _keyed(observations)
        if names := _renamed(old, new):
            old["unit"] = old["unit"].replace(names)
        old, new = (t.assign(copy=t.groupby(list(t.columns)).cumcount()) for t in (old, new))
        return (new.merge(old, how="left", indicator=True)["_merge"] == "both").to_numpy()

    @cached_property
    def unfitted(self) -> np.ndarray:
        """Which units the result has no estimate for. All their data are new to the parameters."""
        return ~self.is_estimated[self.space.index].any(1) & bool(len(self.space))

    def statuses(self, problem: Problem) -> Statuses:
        """The status of each unit whose own fit is missing or unreliable."""
        if not (self._fitted_per_group and self.result and problem.groups):
            return {}
        coordinates, found = self.space.coordinates, {}
        missing = ~self.is_estimated & [c.parameter in self._fitted_per_group for c in coordinates]
        for unit in np.flatnonzero(missing[self.space.index].any(1)).tolist():
            own = [coordinates[place] for place in self.space.index[unit] if missing[place]]
            if without_prior := [c.parameter for c in own if not has_prior(c)]:
                text = _NO_FIT.format(name=without_prior[0])
                text += ". Give it a prior, or fit that unit again."
                found[unit] = Status("failed", text)
            else:
                text = _NO_FIT.format(name=own[0].parameter) + ", so its prior served."
                found[unit] = Status("from priors", text)
        if self.result.summary["command"] == "fit" and "status" in self.result.tables:
            table, groups = self.result.status, problem.groups
            statuses = dict(zip(table["unit"], table["status"], strict=True))
            for unit, group in enumerate(groups.of_unit):
                if (status := statuses.get(groups.names[group], "ok")) != "ok":
                    text = f"The saved fit has the status '{status}' {{where}}. See its warning."
                    found.setdefault(unit, Status("weak", text))
        return found

    def including(self, observations: pd.DataFrame) -> pd.DataFrame:
        """All that a run rests on if it updates the result by these observations."""
        if self.result is None or "informed" not in self.result.tables:
            return observations
        new = observations[~self.informed(observations)]
        return pd.concat([self.result.informed, new], ignore_index=True)

    @property
    def warnings(self) -> list[str]:
        if self.result is None:
            return []
        saved = self.result.summary["parameters"]
        drawn = np.flatnonzero(self.is_drawn)
        # A learned term has the uncertainty of a parameter that the data cannot tell from it.
        held = set(self.result.summary.get("diagnostics", {}).get("held", ()))
        names = sorted({name for place in drawn if (name := self.sources[place])} - held)
        is_usable = (
            self.result.converged or self._fitted_per_group
        )  # then each unit has its own status
        found = [] if is_usable else ["The saved fit had not converged."]
        if self.result.samples is not None:
            return found
        ends = np.array([[saved[name]["lower"], saved[name]["upper"]] for name in names], float)
        closed = np.isfinite(ends).reshape(-1, 2).all(1)
        if open_ended := [name for name, own in zip(names, closed, strict=True) if not own]:
            found.append(
                f"The saved fit has no finite interval for {listed(open_ended)}, "
                "so the uncertainty of whatever depends on that is only a rough guide. Give bounds "
                "and fit again, or sample the posterior."
            )
        if len(names) - len(open_ended) > 1 and "covariance" not in self.result.tables:
            found.append("The saved fit has no covariance, so its estimates vary independently.")
        return found

    @property
    def notes_on_levels(self) -> list[str]:
        """Which levels are new to the fit. A misspelt name would show here."""
        levels: dict[str, dict[str | None, None]] = {}
        for place in np.flatnonzero(self.is_effect & ~self.is_estimated) if self.result else ():
            own = self.space.coordinates[place].id
            if grouping_of(own) != UNIT:
                levels.setdefault(grouping_of(own), {})[own.level] = None
        return [
            f"The fit never saw these levels of {grouping}, so their effects are drawn anew: "
            f"{listed(map(str, names))}."
            for grouping, names in levels.items()
        ]

    @cached_property
    def is_estimated(self) -> np.ndarray:
        """Which coordinates the fit has an estimate for."""
        named = np.array([bool(name) for name in self.sources], bool)
        if not self.is_effect.any():
            return named
        return named | (self.known_effects.rows_of(self.space.ids) >= 0)

    @cached_property
    def is_effect(self) -> np.ndarray:
        return np.array([own.is_effect for own in self.space.ids], bool)

    @cached_property
    def known_effects(self) -> KnownEffects:
        tables = self.result.tables if self.result else {}
        return KnownEffects.of_tables(tables, tables.__getitem__)

    @cached_property
    def _joint_draws(self) -> dict[tuple[int, int], np.ndarray]:
        """The last two sets, by their count and seed."""
        return {}

    @cached_property
    def is_drawn(self) -> np.ndarray:
        return np.ones(len(self.space), bool) if self.held is None else np.isnan(self.held)

    @cached_property
    def _fitted_per_group(self) -> set[str]:
        """The parameters that the result estimated in each group."""
        if not (self.result and self.result.summary.get("each")):
            return set()
        return {ParameterId.parse(name).parameter for name in estimated(self.result)}

    @cached_property
    def _correlations(self) -> Correlations:
        assert self.result is not None
        return Correlations.of(list(estimated(self.result)), self.result.tables.get("covariance"))

    def _scores(self, names: list[str], count: int, seed: int) -> np.ndarray:
        """Standard normals with the result's correlations."""
        distinct, columns = np.unique(names, return_inverse=True)
        normals = [
            generator(seed, name).permutation(stratified_normals(count)) for name in distinct
        ]
        return (self._correlations.root(distinct) @ normals)[columns].T

    def _through_intervals(self, places: np.ndarray, normals: np.ndarray) -> np.ndarray:
        assert self.result is not None
        rows = [self.result.summary["parameters"][self.sources[place]] for place in places]
        quantiles = [[row[key] for row in rows] for key in ("estimate", "lower", "upper")]
        return through_intervals(part_of(self.space, places), np.array(quantiles, float), normals)


def estimated(saved: Result | None) -> dict[str, float]:
    """The estimates, less those of any group whose fit failed."""
    values = saved.values if saved else {}
    return {name: value for name, value in values.items() if words.known(value)}


def with_estimates_free(spec: Specification, saved: Result | None) -> Specification:
    """A parameter that the fit estimated and the config does not list keeps its uncertainty."""
    spec = with_fitted_tables(spec, saved.summary) if saved else spec
    values, choices = estimated(saved), []
    if saved and saved.summary.get("each"):
        values = {ParameterId.parse(name).parameter: value for name, value in values.items()}
    for choice in spec.choices:
        if choice.request.entry is None and choice.request.name in values:
            entry = Varying(start=values[choice.request.name])
            choice = choose_shared(choice.request._replace(entry=entry))
            if spec.groups:
                choice = copied(choice, spec.groups).starting_from(estimated(saved))
        choices.append(choice)
    return dataclasses.replace(spec, choices=choices)


def _keyed(rows: pd.DataFrame) -> pd.DataFrame:
    """What tells observations apart. A date, where there is one, survives a change of `start`."""
    days = rows["date"].to_numpy("M8[D]")
    return pd.DataFrame(
        {
            "unit": rows["unit"].to_numpy(str),
            "when": np.where(np.isnat(days), rows["time"], days.astype(float)),
            "output": rows["output"].to_numpy(str),
            "rank": rows["rank"].fillna(0).to_numpy(int),
            "value": rows["value"].to_numpy(np.float32),  # a spreadsheet may drop the last digits
        }
    )


def _renamed(old: pd.DataFrame, new: pd.DataFrame) -> dict[str, str]:
    """Old units that are gone by name, but most of whose values a new one repeats."""
    only_old = old[~old["unit"].isin(new["unit"]) & (old["value"] != 0)].drop_duplicates()
    only_new = new[~new["unit"].isin(old["unit"]) & (new["value"] != 0)].drop_duplicates()
    pairs = only_old.merge(only_new, on=["when", "output", "rank", "value"])
    names: dict[str, str] = {}
    sizes = only_old["unit"].value_counts(), only_new["unit"].value_counts()
    for before, after, shared in pairs.value_counts(["unit_x", "unit_y"]).reset_index().to_numpy():
        most = shared > 0.9 * min(sizes[0][before], sizes[1][after])
        if most and before not in names and after not in names.values():
            names[before] = after
    return names
