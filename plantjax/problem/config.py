"""The keys of a config, and their types."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    field_serializer,
    field_validator,
    model_validator,
)

from plantjax import methods
from plantjax.core.exceptions import InputError, unknown
from plantjax.methods import MAX_PARTICLES
from plantjax.problem.config_values import MAX_STEPS as MAX_STEPS
from plantjax.problem.config_values import (
    Bounds,
    Count,
    DateOrDays,
    DateOrSteps,
    MethodRequests,
    Names,
    Number,
    Positive,
    Seed,
    Shares,
    Start,
    as_names,
    option_type,
)
from plantjax.problem.prior_entry import PriorEntry

TREE_MODEL = "hidden_markov_tree"

DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal[".", ","]
LetterCase = Literal["ignore", "keep"]


class ConfigSection(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="strings")
    shorthand: ClassVar[str | None] = None
    """The key that a bare string stands for."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if cls.shorthand and isinstance(given, str):
            return {cls.shorthand: given}
        if not isinstance(given, Mapping):
            raise ValueError(f"expected a table of keys, not {given!r}")
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in known:
                raise ValueError(unknown("key", str(key), known))
        return given


class WeatherColumn(ConfigSection):
    """Where a quantity is in the user's table, and its unit or the factor that gives ours."""

    shorthand = "from"
    source: str | None = Field(default=None, alias="from")
    scale: Positive = 1.0
    unit: str | None = None

    @property
    def declares_conversion(self) -> bool:
        """Whether it has a `unit` or a `scale`, which replaces a unit that the file states."""
        return not self.model_fields_set.isdisjoint({"unit", "scale"})


class ColumnConfig(WeatherColumn):
    plus: Names = []
    minus: Names = []
    at_harvest: "ColumnConfig | None" = None  # the same output in a DSSAT A file


class WeatherEntry(WeatherColumn):
    """With the keys for values within a day. `stamps` and `zone` are those of `date`."""

    daily: Literal["sum", "mean", "min", "max"] | None = None
    stamps: Literal["start", "end"] | None = None
    zone: str | None = None
    height: Annotated[Number, Field(ge=0.5, le=100)] | None = None  # of `wind`, in m


class DataConfig(ConfigSection):
    observations: Names = []
    units: Names = []
    weather: Names = []
    management: str | None = None
    latitude: Annotated[Number, Field(ge=-90, le=90)] | None = None
    elevation: Annotated[Number, Field(ge=-500, le=9000)] | None = None
    parameter_files: Names = []
    start: Start | None = None
    end: DateOrSteps | None = None
    columns: dict[str, ColumnConfig] = {}
    wide: str | None = None
    outputs: Annotated[Names, Field(min_length=1)] | None = None
    exclude: Names = []
    weather_columns: dict[str, WeatherEntry] = {}
    fill_weather: bool = False
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    letter_case: LetterCase | None = None
    harvest: str | None = None

    @field_serializer("observations", "units")
    def _as_usually_written(self, files: list[str]) -> str | list[str]:
        return files[0] if len(files) == 1 else files


class Random(ConfigSection):
    """How a parameter varies between units. Its `sd` is estimated unless a number fixes it.

    `by` lists groupings, or is a table in which each grouping has its own entry for the sd.
    """

    shorthand = "law"
    law: Literal["normal", "lognormal"]
    sd: "Entry | None" = None
    by: "Groupings | None" = None


class Varying(ConfigSection):
    """A parameter to estimate or, with `column`, one that is known for each unit."""

    bounds: Bounds | None = None
    start: Number | None = None
    prior: PriorEntry | None = None
    per: Names = []
    column: str | None = None
    random: Random | None = None

    @model_validator(mode="after")
    def _known_or_estimated(self) -> Self:
        if self.column and (others := sorted(self.model_fields_set - {"column"})):
            raise ValueError(f"`column` gives known values, so `{others[0]}` cannot go with it")
        return self

    @field_validator("per", mode="before")
    @classmethod
    def _distinct_columns(cls, given: Any) -> list[str]:
        columns = [] if given in (None, "") else as_names(given)
        if len({column.casefold() for column in columns}) < len(columns):
            raise ValueError(f"a column is listed twice in {columns}")
        return columns

    @field_serializer("per")
    def _as_usually_written(self, columns: list[str]) -> str | list[str]:
        return columns[0] if len(columns) == 1 else columns


_NUMBER, _TABLE = "<number>", "<table>"
Entry = Annotated[
    Annotated[Number, Tag(_NUMBER)] | Annotated[Varying, Tag(_TABLE)],
    Discriminator(lambda given: _TABLE if isinstance(given, Mapping | Varying) else _NUMBER),
]
Groupings = Annotated[
    Annotated[Names, Field(min_length=1), Tag(_NUMBER)]
    | Annotated[dict[str, Entry], Field(min_length=1), Tag(_TABLE)],
    Discriminator(lambda given: _TABLE if isinstance(given, Mapping) else _NUMBER),
]


class TableEntry(ConfigSection):
    """An interpolation table: other knots for it, an order, and what to estimate of it."""

    x: list[Number] | None = None
    y: list[Number] | None = None
    order: Literal["increasing", "decreasing"] | None = None
    knots: Varying | None = None
    factor: Entry | None = None


_KNOTS = "<knots>"
UNION_TAGS = (_NUMBER, _TABLE, _KNOTS)
"""They stand among the keys in the location of a pydantic error."""


def _kind_of_entry(given: Any) -> str:
    if isinstance(given, Mapping):
        return _TABLE if given.keys().isdisjoint(TableEntry.model_fields) else _KNOTS
    return {Varying: _TABLE, TableEntry: _KNOTS}.get(type(given), _NUMBER)


ParameterEntry = Annotated[
    Annotated[Number, Tag(_NUMBER)]
    | Annotated[Varying, Tag(_TABLE)]
    | Annotated[TableEntry, Tag(_KNOTS)],
    Discriminator(_kind_of_entry),
]


_PAIRING = ("correlated", "correlation")


def _with_groups(given: Any) -> Any:
    """Hand each list under `correlated` down to the entries of its outputs."""
    if not isinstance(given, Mapping) or "correlated" not in given:
        return given
    entries = dict(given)
    groups = entries.pop("correlated")
    if not isinstance(groups, list | tuple) or any(len(as_names(group)) < 2 for group in groups):
        raise ValueError(f'correlated must be like [["blade", "petiole"]], not {groups!r}')
    for group in map(as_names, groups):
        for output in group:
            entry = entries.get(output, {})
            entry = {"law": entry} if isinstance(entry, str) else entry
            if isinstance(entry, Mapping):
                if "correlated" in entry:
                    raise ValueError(f"{output} is listed twice in correlated; make one list")
                entries[output] = {**entry, "correlated": group}
    return entries


class Error(ConfigSection):
    shorthand = "law"
    law: str = "combined"
    sd: Entry | None = None
    cv: Entry | None = None
    df: Entry | None = None
    dispersion: Entry | None = None
    trials: Entry | None = None
    detection_limit: Positive | None = None
    same_as: str | None = None
    correlated: Names = []  # its group, handed down from `correlated` under [errors]
    correlation: Entry | None = None

    @model_validator(mode="after")
    def _own_or_shared(self) -> Self:
        others = sorted(self.model_fields_set - {"same_as", "detection_limit", *_PAIRING})
        if self.same_as and others:
            raise ValueError(f"`same_as` shares a whole error, so `{others[0]}` cannot go with it")
        return self

    @property
    def entries(self) -> dict[str, float | Varying]:
        """What the config says of the distribution's parameters."""
        given = {name: getattr(self, name) for name in ("sd", "cv", "df", "dispersion", "trials")}
        return {name: entry for name, entry in given.items() if entry is not None}


class OutputModelError(ConfigSection):
    sd: Entry | None = None
    size: Positive | None = None


class ModelError(ConfigSection):
    """Model error, with some of its parameters set. Any other key names an output."""

    days: Entry | None = None
    power: Entry | None = None
    correlation: Entry | None = None
    outputs: dict[str, OutputModelError] = {}

    @model_validator(mode="wrap")
    @classmethod
    def _with_outputs(cls, given: Any, validate: Any) -> Any:
        if not isinstance(given, Mapping):
            return validate(given)
        named = {
            k: v for k, v in given.items() if k not in cls.model_fields and isinstance(v, Mapping)
        }
        rest = {key: value for key, value in given.items() if key not in named}
        return validate(rest | {"outputs": named} if named else rest)

    @model_validator(mode="after")
    def _shared_by_all(self) -> Self:
        for entry in (
            self.days,
            self.power,
            self.correlation,
            *(o.sd for o in self.outputs.values()),
        ):
            if isinstance(entry, Varying) and (entry.per or entry.column or entry.random):
                raise ValueError("all units share it, so it takes no `per`, `column` or `random`")
        if self.days == 0:
            raise ValueError("`days` must be above 0")
        return self


def _switch(value: Any) -> Any:
    if not (isinstance(value, bool) or value == "auto"):
        raise ValueError(f'expected "auto", true, false or a table, not {value!r}')
    return value


class CorrelationsConfig(ConfigSection):
    correlated: list[Annotated[list[str], Field(min_length=2)]] = []


class GroupConfig(ConfigSection):
    outputs: Annotated[Names, Field(min_length=1)]
    parameters: Names = []
    candidates: Names = []


def _section_of_options(*kinds: methods.Kind) -> type[ConfigSection]:
    """A section with a key for each option that the registry's methods of these kinds declare."""
    keys: dict[str, Any] = {
        option.name: (option_type(option) | None, None) for option in methods.options_of(*kinds)
    }
    return pydantic.create_model("MethodOptions", __base__=ConfigSection, **keys)


_FitOptions: Any = _section_of_options("fit", "population", "trees")
_FilterOptions: Any = _section_of_options("filter")


def _default_estimator(given: dict[str, Any]) -> str:
    return "protocol" if given.get("groups") else methods.default("fit")


class FitConfig(_FitOptions):
    groups: list[GroupConfig] | None = None
    method: str = Field(default_factory=_default_estimator)
    each: str | None = None


class FilterConfig(_FilterOptions):
    method: str = methods.default("filter")
    each: str | None = None


class ForecastConfig(ConfigSection):
    as_of: DateOrSteps | None = None
    until: DateOrSteps | None = None
    weathers: Names = []
    replace: Names = []
    thresholds: dict[str, Number] = {}
    each: str | None = None
    units: Names = []
    draws: Annotated[Count, Field(ge=50, le=100_000)] | None = None
    method: Literal["nested", "ensemble"] | None = None
    particles: Annotated[Count, Field(ge=10, le=MAX_PARTICLES)] | None = None


class Compare(ConfigSection):
    datasets: Annotated[Count, Field(ge=2, le=10_000)] = 20
    filters: MethodRequests | None = None
    estimators: MethodRequests | None = None
    particles: list[Annotated[Count, Field(ge=10, le=MAX_PARTICLES)]] = [100, 1_000, 10_000]
    truth: dict[str, Number] = {}


class Simulate(ConfigSection):
    runs: Annotated[Count, Field(le=MAX_PARTICLES)] | None = None
    density: Positive | None = None
    harvest: Names = []
    draws: Annotated[Count, Field(ge=50, le=100_000)] | None = None


class ParameterChange(ConfigSection):
    """What a scenario does to each draw of a parameter. A bare number stands for its `value`."""

    value: Number | None = None
    times: Number | None = None
    plus: Number | None = None

    @model_validator(mode="after")
    def _one_change(self) -> Self:
        if [self.value, self.times, self.plus].count(None) != 2:
            raise ValueError("expected a number, or { times = 1.1 }, or { plus = 5 }")
        return self


def _as_change(given: Any) -> Any:
    return given if isinstance(given, Mapping) else {"value": given}


class ScenarioConfig(ConfigSection):
    name: Annotated[str, Field(min_length=1)]
    management: str | None = None
    start: DateOrDays | None = None
    end: DateOrSteps | None = None
    parameters: dict[str, Annotated[ParameterChange, BeforeValidator(_as_change)]] = {}


class TotalsConfig(ConfigSection):
    shorthand = "weight"
    weight: str | None = None
    by: str | None = None


class Sensitivity(ConfigSection):
    method: Literal["both", "sobol", "morris"] = "both"
    samples: Annotated[Count, Field(ge=16, le=2**20)] = 1024
    trajectories: Annotated[Count, Field(ge=2, le=10_000)] = 50
    spread: Annotated[Positive, Field(lt=1)] = 0.2
    outputs: Names = []


class Evaluate(ConfigSection):
    by: str | None = None
    folds: Annotated[Count, Field(ge=2, le=1000)] | None = None
    seen: Shares = []


class Config(ConfigSection):
    model: str
    seed: Seed = 0
    precision: Literal["float64", "float32"] = "float64"
    settings: dict[str, Any] = {}
    data: DataConfig = Field(default_factory=DataConfig)
    parameters: dict[str, ParameterEntry] = {}
    errors: Annotated[dict[str, Error], BeforeValidator(_with_groups)] = {}
    model_error: Annotated[
        Annotated[bool | str, BeforeValidator(_switch), Tag(_NUMBER)]
        | Annotated[ModelError, Tag(_TABLE)],
        Discriminator(lambda given: _TABLE if isinstance(given, Mapping | ModelError) else _NUMBER),
    ] = "auto"
    random: CorrelationsConfig = Field(default_factory=CorrelationsConfig)
    fit: FitConfig = Field(default_factory=FitConfig)
    filter: FilterConfig = Field(default_factory=FilterConfig)
    evaluate: Evaluate = Field(default_factory=Evaluate)
    forecast: ForecastConfig = Field(default_factory=ForecastConfig)
    compare: Compare = Field(default_factory=Compare)
    simulate: Simulate = Field(default_factory=Simulate)
    sensitivity: Sensitivity = Field(default_factory=Sensitivity)
    scenarios: list[ScenarioConfig] = []
    totals: TotalsConfig | None = None


class ConfigError(InputError):
    """An error at a key such as `parameters.rue`. `error_context` adds the file's name."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(f"{key}: {cause}" if key else cause)
