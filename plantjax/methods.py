"""The registry of methods: where each is, which options it takes, and what it can do.

To add a method, write its function and add an entry to `REGISTRY`. The function is called as
`function(inference, seed=…, progress=…, **options)` and returns an `Outcome`. It is imported only
when it is run. The keys of a config's [fit] and [filter], their checks, and the command line's
lists of methods are all derived from the entries.
"""

import dataclasses
import enum
import numbers
from collections.abc import Callable, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from plantjax.core.exceptions import InputError, unknown

MAX_PARTICLES = 100_000_000

Kind = Literal["fit", "filter", "population", "trees"]
"""The last two are what `fit` runs when a parameter is `random`, and on a `TreeProblem`."""


class Option(NamedTuple):
    """A keyword of a method, which is also a key of the config. The method has the default."""

    name: str
    type: Any  # a plain `int` is at least 1, and a plain `float` above 0
    least: float | None = None
    most: float | None = None
    check: Callable[[Any], Any] | None = None  # replaces those limits; raises a ValueError


class PriorForm(enum.Enum):
    """How a method takes a saved fit as its prior. The value is the method's keyword for it."""

    SAMPLER = "prior"  # a function that draws parameter values
    DRAWS = "prior_draws"  # the saved posterior's own draws


@dataclasses.dataclass(frozen=True)
class Method:
    """An estimator, a sampler or a filter."""

    kind: Kind
    name: str
    source: str | Callable[..., Any]  # "module:function" within plantjax, or the function
    title: str  # in a report
    options: tuple[Option, ...] = ()
    _: dataclasses.KW_ONLY
    stacked_source: str | None = None  # `function(stack, seed=…, **options) -> Fits`, for `each`
    prior_form: PriorForm | None = None
    maximises: bool = False  # it returns the maximum itself, so its AICc can choose a model
    is_sampler: bool = False  # it draws from the posterior
    is_smoother: bool = False
    learns_parameters: bool = False  # a filter that can estimate parameters with the states
    trains_terms: bool = False  # learned terms
    takes_model_error: bool = True
    takes_random_events: bool = True

    @property
    def function(self) -> Callable[..., Any]:
        return _imported(self.source) if isinstance(self.source, str) else self.source

    @property
    def stacked_function(self) -> Callable[..., Any] | None:
        """The form that fits many groups of a deterministic model in one batch, if there is one."""
        return _imported(self.stacked_source) if self.stacked_source else None

    def takes(self, key: str) -> bool:
        return any(option.name == key for option in self.options)

    def select(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the options that are set, and that this method takes."""
        return {k: value for k, value in options.items() if self.takes(k) and value is not None}


def _check_bandwidth(value: Any) -> Any:
    is_number = isinstance(value, float | int) and not isinstance(value, bool)
    if value != "search" and not (is_number and 0 <= value <= 1):
        raise ValueError(f'expected a number from 0 to 1, or "search", not {value!r}')
    return value


def _check_replicates(value: Any) -> Any:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not (value == 0 or 40 <= int(value) <= 10_000):
        raise ValueError(
            f"expected 40 replicates or more, up to 10,000, or 0 for none, not {value!r}"
        )
    return value


def _check_level(value: Any) -> Any:
    """A level such as 2021 is naturally written as a number."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return str(value) if is_whole else value


STARTS = Option("starts", int, most=10_000)
PROFILE = Option("profile", bool)
ITERATIONS = Option("iterations", int, most=1_000_000)
PARTICLES = Option("particles", int, most=1_000_000)
BOOTSTRAP = Option("bootstrap", int, check=_check_replicates)
PUBLISHED = Option("published", bool)
GROUPS = Option("groups", list)  # `FitConfig` has the keys of its tables
TESTS = Option("tests", bool)
REFERENCE = Option("reference", str, check=_check_level)
ESS = Option("ess", int, least=100, most=1_000_000)
CHAINS = Option("chains", int, most=10_000)
PROPOSAL = Option("proposal", Literal["adapted", "prior"])
TRAINING = (
    Option("learning_rate", float),
    Option("batch", int, most=100_000),
    Option("penalty", float),
)

FILTER_PARTICLES = Option("particles", int, most=MAX_PARTICLES)
SCHEMES = (Option("resampler", Callable), Option("proposal", Callable))  # only from Python
JOINT = Option("joint", bool)
KERNEL = (
    Option("weights", Literal["density", "kernel"]),
    Option("shrink", bool),
    Option("bandwidth", float | str, check=_check_bandwidth),
    Option("observation_bandwidth", float),
)

_ITERATED = (STARTS, ITERATIONS, PARTICLES)
_CHAINED = (STARTS, ESS, CHAINS)

_estimator = partial(Method, "fit")
_maximiser = partial(Method, "fit", maximises=True)
_without_model_error = partial(Method, "fit", takes_model_error=False)
_sampler = partial(Method, "fit", is_sampler=True, prior_form=PriorForm.DRAWS)
_filter = partial(Method, "filter")
_learning_filter = partial(_filter, learns_parameters=True, prior_form=PriorForm.SAMPLER)
_kalman_filter = partial(_learning_filter, takes_random_events=False)
_kalman_smoother = partial(_filter, is_smoother=True, takes_random_events=False)
_population_maximiser = partial(Method, "population", maximises=True)
_population_sampler = partial(Method, "population", is_sampler=True)
_for_trees = partial(Method, "trees")

REGISTRY = (
    _maximiser(
        "mle",
        "estimation.mle:mle",
        "maximum likelihood",
        (STARTS, PROFILE),
        stacked_source="estimation.mle:mle_stack",
    ),
    _maximiser(
        "protocol",
        "workflows.protocol.fitting:protocol",
        "AgMIP protocol",
        (GROUPS, STARTS, PROFILE),
    ),
    _estimator(
        "icpf",
        "estimation.icpf.fitting:icpf",
        "iterated convolution filter",
        (*_ITERATED, BOOTSTRAP, PUBLISHED),
    ),
    _estimator("if2", "estimation.if2:if2", "iterated filtering", _ITERATED),
    _maximiser(
        "adam",
        "estimation.adam.fitting:adam",
        "Adam",
        (ITERATIONS, PARTICLES, *TRAINING),
        trains_terms=True,
    ),
    _without_model_error(
        "gls",
        "estimation.gls:gls",
        "generalised least squares",
        (STARTS,),
        stacked_source="estimation.gls:gls_stack",
    ),
    _without_model_error(
        "smc-em", "estimation.em.fitting:smc_em", "EM with particles", (*_ITERATED, PUBLISHED)
    ),
    _without_model_error(
        "mcmc-em",
        "estimation.em.fitting:mcmc_em",
        "EM with Markov chains",
        (STARTS, ITERATIONS, PUBLISHED),
    ),
    _sampler("posterior", "bayes.fitting:posterior", "posterior", (STARTS, ESS)),
    _sampler(
        "importance", "bayes.fitting:importance", "importance sampling", (STARTS, ESS, PROPOSAL)
    ),
    _sampler("metropolis", "bayes.fitting:metropolis", "adaptive Metropolis", _CHAINED),
    _sampler("nuts", "bayes.fitting:nuts", "NUTS", _CHAINED),
    _sampler("smc", "bayes.fitting:smc", "tempered SMC", (STARTS, ESS, PARTICLES)),
    _sampler("pmmh", "bayes.fitting:pmmh", "particle MCMC", (*_CHAINED, PARTICLES)),
    _filter(
        "bootstrap",
        "filters.running:bootstrap",
        "bootstrap particle filter",
        (FILTER_PARTICLES, *SCHEMES),
    ),
    _filter(
        "smoother",
        "filters.running:smoother",
        "particle smoother",
        (FILTER_PARTICLES,),
        is_smoother=True,
    ),
    _learning_filter(
        "convolution",
        "filters.learning:convolution",
        "convolution particle filter",
        (FILTER_PARTICLES, *KERNEL),
    ),
    _kalman_filter(
        "enkf", "filters.learning:enkf", "ensemble Kalman filter", (FILTER_PARTICLES, JOINT)
    ),
    _kalman_filter("ukf", "filters.learning:ukf", "unscented Kalman filter", (JOINT,)),
    _kalman_filter("ekf", "filters.learning:ekf", "extended Kalman filter", (JOINT,)),
    _kalman_smoother(
        "enks", "filters.learning:enks", "ensemble Kalman smoother", (FILTER_PARTICLES,)
    ),
    _kalman_smoother("uks", "filters.learning:uks", "unscented Kalman smoother"),
    _kalman_smoother("eks", "filters.learning:eks", "extended Kalman smoother"),
    _population_maximiser(
        "saem", "mixed.fitting:saem", "SAEM", (STARTS, ITERATIONS, CHAINS, PROFILE, TESTS)
    ),
    _population_maximiser(
        "mle", "mixed.fitting:mle", "maximum likelihood", (STARTS, PROFILE, TESTS, REFERENCE)
    ),
    _population_sampler("nuts", "mixed.posterior:nuts", "NUTS", (*_CHAINED, REFERENCE)),
    _population_sampler("posterior", "mixed.posterior:nuts", "posterior", (*_CHAINED, REFERENCE)),
    _population_sampler(
        "importance", "mixed.posterior:importance", "importance sampling", _CHAINED
    ),
    _population_sampler(
        "metropolis", "mixed.posterior:metropolis", "adaptive Metropolis", _CHAINED
    ),
    _population_sampler("smc", "mixed.posterior:smc", "tempered SMC", _CHAINED),
    _for_trees("em", "trees.estimating:finish", "EM", (STARTS,)),
    _for_trees("mle", "trees.estimating:finish", "maximum likelihood", (STARTS,)),
    _for_trees("nuts", "trees.estimating:finish", "NUTS", _CHAINED, is_sampler=True),
)


def of_kind(kind: Kind) -> dict[str, Method]:
    """The methods of one kind, by name. The first is the default."""
    return {method.name: method for method in REGISTRY if method.kind == kind}


def default(kind: Kind) -> str:
    return next(iter(of_kind(kind)))


def named(kind: Kind, name: str) -> Method:
    """The method that a name stands for. An unknown name is refused."""
    methods = of_kind(kind)
    if name in methods:
        return methods[name]
    if kind == "fit" and name in of_kind("population"):
        raise InputError(
            f'{name} needs a parameter that varies, as in rate = {{ random = "lognormal" }}'
        )
    noun = "method for trees" if kind == "trees" else f"{kind} method"
    raise InputError(unknown(noun, name, methods))


def options_of(*kinds: Kind) -> list[Option]:
    """Every option that some method of these kinds takes, once."""
    options = (option for method in REGISTRY if method.kind in kinds for option in method.options)
    return list(dict.fromkeys(options))


def title(name: str) -> str:
    """What a report calls a method. A name that is not in the registry stands for itself."""
    return next((method.title for method in REGISTRY if method.name == name), name)


def _imported(source: str) -> Callable[..., Any]:
    return resolve_name(f"plantjax.{source}")
