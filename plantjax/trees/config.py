"""The config of a hidden Markov tree."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from plantjax.core.exceptions import unknown
from plantjax.problem.config import (
    ConfigSection,
    Count,
    DecimalMark,
    FitConfig,
    LetterCase,
    Names,
    Seed,
)

MAX_STATES = 30
MAX_SAMPLES = 10_000
COUNT_LAWS = ("poisson", "binomial", "negative_binomial", "count")
LAWS = ("categorical", "bernoulli", *COUNT_LAWS, "normal", "lognormal", "gamma")

Classes = Annotated[Names, Field(min_length=1)]


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple | range) else [value]


class Attribute(ConfigSection):
    """Something known of each vertex, where it comes from, and its distribution in each state."""

    shorthand = "law"
    law: str | None = None
    source: str | None = Field(default=None, alias="from")
    own_class: Classes | None = Field(default=None, alias="is")
    count: Classes | None = None
    has: Classes | None = None
    sum: str | None = None
    mean: str | None = None
    of: Classes | None = None
    missing: Annotated[list[float | str], BeforeValidator(_listed)] = Field(default=[])
    letter_case: LetterCase | None = None
    shift: Annotated[int, Field(ge=0, le=10**9)] | None = None
    trials: Annotated[Count, Field(le=10**9)] | None = None

    @property
    def law_name(self) -> str:
        return self.law or ("count" if self.count else "bernoulli")

    @property
    def is_from_classes(self) -> bool:
        """Whether it is derived from the classes of entities, and not from a feature."""
        return bool(self.own_class or self.count or self.has)

    @property
    def missing_numbers(self) -> list[float]:
        return [mark for mark in self.missing if not isinstance(mark, str)]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        ways = {"from": self.source, "is": self.own_class, "count": self.count}
        ways |= {"has": self.has, "sum": self.sum, "mean": self.mean}
        given = [key for key, value in ways.items() if value]
        if len(given) > 1:
            raise ValueError(f"`{given[0]}` and `{given[1]}` cannot go together")
        if self.law is None and not self.is_from_classes:
            raise ValueError(f"give a `law`, from: {', '.join(LAWS)}")
        if self.law_name not in LAWS:
            raise ValueError(unknown("law", self.law_name, LAWS))
        if self.of and not (self.sum or self.mean):
            raise ValueError("`of` picks the components for `sum` or `mean`, so it needs one")
        if self.shift is not None and self.law_name not in COUNT_LAWS:
            raise ValueError(f"`shift` is for the laws of counts: {', '.join(COUNT_LAWS)}")
        if self.letter_case and self.law != "categorical":
            raise ValueError("`letter_case` is for the categorical law")
        if self.trials and self.law != "binomial":
            raise ValueError("`trials` is for the binomial law")
        return self


class TreeData(ConfigSection):
    trees: Annotated[Names, Field(min_length=1)]
    scale: Count | None = None
    decimal: DecimalMark | None = None


class Tree(ConfigSection):
    states: Annotated[
        list[Annotated[Count, Field(le=MAX_STATES)]], BeforeValidator(_listed), Field(min_length=1)
    ] = Field(default=[2, 3, 4, 5])
    criterion: Literal["bic", "icl"] = "bic"
    transitions: Literal["by_edge", "shared"] = "by_edge"
    ordered: bool = False
    samples: Annotated[int, Field(ge=0, le=MAX_SAMPLES)] = 0
    attributes: Annotated[dict[str, Attribute], Field(min_length=1)]


class TreeFitConfig(FitConfig):
    method: str = "em"


class TreePrior(ConfigSection):
    prior: str


class TreeConfig(ConfigSection):
    model: str
    seed: Seed = 0
    precision: Literal["float64"] = "float64"
    data: TreeData
    tree: Tree
    parameters: dict[str, TreePrior] = Field(default={})
    fit: TreeFitConfig = Field(default_factory=TreeFitConfig)
