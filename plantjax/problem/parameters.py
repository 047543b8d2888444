"""The config's [parameters]: which are fixed and at what, and which are estimated from where."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.core.model import Parameter
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.priors import Prior
from plantjax.core.space import Coordinate, Space
from plantjax.problem.config import ConfigError, Random, Varying
from plantjax.problem.levels import ParameterLevels, entries_of_levels
from plantjax.problem.units import Units


class Request(NamedTuple):
    """A parameter of the model or of the errors, and what the config says of it at `key`."""

    id: ParameterId
    key: str
    declared: Parameter
    entry: float | Varying | None

    @property
    def name(self) -> str:
        return self.id.name


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """A parameter's part in a problem: known values, or coordinates to estimate."""

    request: Request
    known: np.ndarray | float = math.nan  # one value, or one for each unit
    coordinates: tuple[Coordinate, ...] = ()
    level: np.ndarray | int = 0  # each unit's position in `coordinates`; see `ssm.fixed_levels`
    levels: ParameterLevels | None = None  # if it has `per`

    @property
    def values(self) -> np.ndarray:
        """The value for all units or for each: a free parameter's start."""
        if not self.coordinates:
            return np.asarray(self.known, float)
        starts = np.asarray(np.array([c.start for c in self.coordinates])[self.level])
        return np.where(self.is_fixed, self.known, starts) if self.fixed_levels else starts

    @property
    def is_fixed(self) -> np.ndarray:
        """Whether the value is known, for all units or for each."""
        return np.asarray(~np.isnan(self.known))

    @property
    def fixed_levels(self) -> dict[ParameterId, float]:
        fixed = self.levels.fixed if self.levels else {}
        return {self.request.id._replace(level=level): fixed[level] for level in fixed}

    @property
    def per(self) -> list[str]:
        """The columns whose levels it has a value for."""
        return getattr(self.request.entry, "per", [])

    @property
    def random(self) -> Random | None:
        """How it varies between units, around its value."""
        return getattr(self.request.entry, "random", None)

    @property
    def names(self) -> set[str]:
        ids = [*(coordinate.id for coordinate in self.coordinates), *self.fixed_levels]
        return {self.request.name, *(own.name for own in ids), *(own.wider.name for own in ids)}

    def starting_from(self, values: Mapping[str, float]) -> "Choice":
        """Move the starts, or a default that the config does not override, to these values."""
        name, declared, entry = self.request.name, self.request.declared, self.request.entry
        if entry is None and name in values:
            check_inside(name, values[name], declared.lower, declared.upper)
            return dataclasses.replace(self, known=values[name])
        moved = []
        for c in self.coordinates:
            options = c.name, c.id.wider.name, name  # a level serves all its groups
            start = next((values[option] for option in options if option in values), c.start)
            moved.append(c._replace(start=min(max(start, c.lower), c.upper)))
        return dataclasses.replace(self, coordinates=tuple(moved))

    def fixing_levels(self, values: Mapping[str, float]) -> "Choice":
        """With these levels fixed too, and their coordinates gone."""
        assert self.levels
        levels = self.levels._replace(fixed={**self.levels.fixed, **values})
        kept = tuple(c for c in self.coordinates if c.id.level not in values)
        place = {coordinate.id.level: at for at, coordinate in enumerate(kept)}
        level = np.array([place.get(name, 0) for name in levels.names])[levels.of_unit]
        return Choice(self.request, levels.fixed_values, kept, level, levels)


def choose(request: Request, units: Units) -> Choice:
    own, key, declared, entry = request
    if isinstance(entry, Varying) and entry.column:
        return Choice(request, units.numbers(entry.column, key, declared.lower, declared.upper))
    choice = choose_shared(request)
    if not (isinstance(entry, Varying) and entry.per):
        return choice
    names, level = np.unique(units.combinations(entry.per, key), return_inverse=True)
    if entry.random and len(names) == len(level) > 1:
        cause = "each unit has a level of its own, which leaves nothing for `random` to explain"
        raise ConfigError(f"{key}.per", cause)
    levels, (common,) = ParameterLevels(names.tolist(), level, {}), choice.coordinates
    coordinates = {name: common._replace(id=own._replace(level=name)) for name in levels.names}
    fixed = {}
    for name, given in entries_of_levels(own.name, entry, levels.names, units.data).items():
        if isinstance(given, Varying):
            coordinates[name] = _own_coordinate(request, coordinates[name], given)
        else:
            check_inside(f"{key}[{name}]", given, declared.lower, declared.upper)
            fixed[name] = given
    choice = Choice(request, coordinates=tuple(coordinates.values()), level=level, levels=levels)
    return choice.fixing_levels(fixed) if fixed else choice


def _own_coordinate(request: Request, common: Coordinate, given: Varying) -> Coordinate:
    """A level with its own start, bounds or prior. It takes the rest from its parameter."""
    assert isinstance(request.entry, Varying)
    key = f"{request.key}[{common.id.level}]"
    changes = {name: getattr(given, name) for name in given.model_fields_set}
    entry = request.entry.model_copy(update={"start": None} | changes)
    lower, upper, prior = _range(key, request.declared, entry)
    if entry.start is None and not given.prior and lower < common.start < upper:
        return Coordinate(common.id, common.start, lower, upper, prior)
    start = _start(key, request.declared, entry, lower, upper, prior)
    return Coordinate(common.id, start, lower, upper, prior)


def choose_shared(request: Request) -> Choice:
    """The choice for a parameter that has one value for all units."""
    own, key, declared, entry = request
    if not isinstance(entry, Varying):
        value = declared.default if entry is None else entry
        if value is None:
            raise ConfigError(
                key, "the model has no default; give a number, or a table to estimate"
            )
        check_inside(key, value, declared.lower, declared.upper)
        return Choice(request, value)
    lower, upper, prior = _range(key, declared, entry)
    start = _start(key, declared, entry, lower, upper, prior)
    return Choice(request, coordinates=(Coordinate(own, start, lower, upper, prior),))


def build_space(choices: Sequence[Choice], units: int) -> tuple[tuple[str, ...], Space]:
    """The names of the free parameters, and their space."""
    free = [choice for choice in choices if choice.coordinates]
    coordinates: list[Coordinate] = []
    index = np.zeros((units, len(free)), np.int32)
    for position, choice in enumerate(free):
        index[:, position] = len(coordinates) + choice.level
        coordinates += choice.coordinates
    return tuple(choice.request.name for choice in free), Space.of(coordinates, index)


def narrowed_bounds(key: str, entry: Varying, lower: float, upper: float) -> tuple[float, float]:
    """The entry's own `bounds`, which must lie within these. An infinite one changes nothing."""
    if not entry.bounds:
        return lower, upper
    for bound in filter(math.isfinite, entry.bounds):
        check_inside(f"{key}.bounds", bound, lower, upper)
    return max(lower, entry.bounds[0]), min(upper, entry.bounds[1])


def _range(key: str, declared: Parameter, entry: Varying) -> tuple[float, float, Prior | None]:
    lower, upper = declared.lower, declared.upper
    if entry.random and entry.random.law == "lognormal":
        lower = max(lower, 0.0)
        if upper <= 0 or (entry.start is not None and entry.start <= 0):
            raise ConfigError(key, 'a log-normal parameter is positive; use random = "normal"')
    lower, upper = narrowed_bounds(key, entry, lower, upper)
    if lower == upper:
        raise ConfigError(f"{key}.bounds", f"the model's bounds leave only {lower:g}; fix it there")
    if entry.prior is None:
        return lower, upper, None
    try:
        if isinstance(entry.prior, str):
            prior = Prior.parse(entry.prior, lower, upper)
        else:
            prior = entry.prior.truncated(lower, upper)
    except InputError as error:
        raise ConfigError(key, str(error)) from None
    return prior.lower, prior.upper, prior


def _start(
    key: str, declared: Parameter, entry: Varying, lower: float, upper: float, prior: Prior | None
) -> float:
    default = declared.default
    if entry.start is not None:
        check_inside(f"{key}.start", entry.start, lower, upper)
        return entry.start
    if prior and not (declared.source and default is not None and lower < default < upper):
        return float(prior.quantile(0.5))
    if default is None and not math.isfinite(upper - lower):
        raise ConfigError(key, "the model has no default; give a start, a prior or two bounds")
    return float(_within(math.nan if default is None else default, lower, upper))


def start_near(
    entry: Any, coordinate: Coordinate, defaults: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """The starts that these defaults would give. They stay where the config sets them."""
    if entry.start is not None or entry.prior:
        return starts
    moved = _within(defaults, coordinate.lower, coordinate.upper)
    return np.where(np.isfinite(defaults), moved, starts)


def _within(default: Any, lower: float, upper: float) -> np.ndarray:
    if math.isfinite(upper - lower):
        return np.where((lower < default) & (default < upper), default, (lower + upper) / 2)
    return np.clip(default, lower, upper)


def check_inside(key: str, value: float, lower: float, upper: float) -> None:
    if not lower <= value <= upper:
        raise ConfigError(key, f"{value:g} is outside the bounds [{lower:g}, {upper:g}]")
