"""What tracing a model reveals: its state, its draws, the weather it reads and its outputs.

Tracing uses shapes only, so a faulty model is refused before anything compiles.
"""

import dataclasses
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from plantjax.core.behaviour import Behaviour
from plantjax.core.dependence import Sources, sources
from plantjax.core.discrepancy import Discrepancy
from plantjax.core.draw import INVALID, Draw, Shape, Site
from plantjax.core.events import event_names
from plantjax.core.exceptions import InputError
from plantjax.core.history import check_history, history_fields, stand_ins
from plantjax.core.model import Curve, Model, State, StaticModel, parameters_of, static_fields

ROW_KEY, ROW_TIME = "key of the row", "time of the row"
"""The columns that a curve with covariates has beside those. See `problem.covariates`."""


class Field(NamedTuple):
    """A named array. `discrete` is the dtype of an integer or boolean one, and else None."""

    name: str
    shape: Shape
    discrete: np.dtype | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Structure:
    """A traced model. Draws whose sd is fixed at zero are left out."""

    static_model: StaticModel
    outputs: tuple[Field, ...]
    state: tuple[Field, ...] = ()
    weather: tuple[str, ...] = ()
    initial_draws: tuple[Field, ...] = ()
    step_draws: tuple[Field, ...] = ()
    settling: tuple[str, ...] = ()  # the outputs whose observations may be used before their date
    discrepancy: Discrepancy | None = None

    def with_discrepancy(self, discrepancy: Discrepancy | None) -> "Structure":
        """An organ's model error still changes after it has settled, so none is used early."""
        settling = () if discrepancy else self.settling
        if discrepancy and self.events:
            others = tuple(name for name in discrepancy.unmeasured if name not in self.events)
            discrepancy = dataclasses.replace(discrepancy, unmeasured=others)
        return dataclasses.replace(self, settling=settling, discrepancy=discrepancy)

    @property
    def is_curve(self) -> bool:
        return issubclass(self.static_model.kind, Curve)

    @property
    def covariates(self) -> tuple[str, ...]:
        """What a curve takes beside the time."""
        return _covariates(self.static_model) if self.is_curve else ()

    @property
    def events(self) -> tuple[str, ...]:
        """The outputs that are the times of events. They come after the model's own."""
        return event_names({f.name for f in self.state}, [f.name for f in self.outputs])

    @property
    def own_outputs(self) -> tuple[Field, ...]:
        """The outputs that have a value at every time, as the time of an event has not."""
        events = self.events
        return tuple(field for field in self.outputs if field.name not in events)

    @property
    def scalar_outputs(self) -> list[str]:
        """The names of the own outputs that are not by rank."""
        return [field.name for field in self.own_outputs if not field.shape]

    @property
    def is_stochastic(self) -> bool:
        return bool(self.initial_draws or self.step_draws)

    @property
    def discrete_draws(self) -> tuple[str, ...]:
        """The names of the Bernoulli, Poisson and binomial draws."""
        draws = *self.initial_draws, *self.step_draws
        return tuple(field.name for field in draws if field.discrete is not None)

    @property
    def numbers_in_state(self) -> int:
        return sum(field.size for field in self.state)

    @property
    def numbers_in_outputs(self) -> int:
        """At one time. An output by rank has a number for each rank."""
        return sum(field.size for field in self.outputs)

    @property
    def noise_sizes(self) -> tuple[int, int]:
        """How many standard normals `initial` takes, and how many each step takes."""
        return sum(f.size for f in self.initial_draws), sum(f.size for f in self.step_draws)


def trace(static_model: StaticModel, zeros: frozenset[str] = frozenset()) -> Structure:
    """The structure of a model in which the parameters named in `zeros` are fixed at 0."""
    assert static_model.behaviour
    structure, initial, step = static_model.behaviour.traced
    values: list[Sources] = [None if n in zeros else frozenset() for n in static_model.parameters]

    def live(draws: tuple[Field, ...], sds: Jaxpr | None) -> tuple[Field, ...]:
        if sds is None:
            return ()
        found = sources(sds, values + [frozenset()] * (len(sds.invars) - len(values)))
        return tuple(field for field, sd in zip(draws, found, strict=False) if sd is not None)

    return dataclasses.replace(
        structure,
        static_model=static_model,
        initial_draws=live(structure.initial_draws, initial),
        step_draws=live(structure.step_draws, step),
    )


def static_model_of(model: Model | Curve) -> StaticModel:
    """The model as it computes now. Each call traces its methods, and refuses a faulty one."""
    settings = static_fields(model)
    for name, value in settings:
        try:
            hash(value)
        except TypeError:
            raise InputError(
                f"the setting {name!r} must be hashable: use a number, a string or a tuple"
            ) from None
    untraced = StaticModel(type(model), settings, tuple(parameters_of(model)))
    behaviour = Behaviour.of(partial(_trace_whole, untraced))
    return dataclasses.replace(untraced, behaviour=behaviour)


def _trace_whole(static_model: StaticModel) -> tuple[Any, list[Any]]:
    """What `trace` needs, and all that a compiled program takes from the model."""
    parts: list[Any] = [static_model.kind.__name__, static_model.parameters]
    parts.extend((name, own.linearised_parts) for name, own in static_model.learned.items())
    traced = _trace_all_draws(static_model, parts)
    if not traced[0].is_curve:
        unset = static_model.build(dict.fromkeys(static_model.parameters, math.nan))
        try:
            parts.append(sorted(unset.state_bounds().items()))
        except Exception as error:
            raise InputError(_explain(error, static_model, "state_bounds")) from error
    return traced, parts


class _AnyWeather(Mapping[str, Any]):
    """Weather that has every column, and notes which are read."""

    def __init__(self, value: Any, time: Any, read: dict[str, int]) -> None:
        self.value, self.time, self.read = value, time, read

    def __getitem__(self, name: str) -> Any:
        if name == "time":
            return self.time
        # The sum tells the columns apart in the jaxpr.
        return self.value + self.read.setdefault(name, len(self.read))

    def __iter__(self) -> Iterator[str]:
        raise TypeError("read the weather by name, as in weather['tmean']")

    def __len__(self) -> int:
        return len(self.read)


def _trace_all_draws(
    static_model: StaticModel, parts: list[Any]
) -> tuple[Structure, Jaxpr | None, Jaxpr | None]:
    call = partial(_call, static_model, parts)
    if issubclass(static_model.kind, Curve):
        return _trace_curve(static_model, parts), None, None

    read: dict[str, int] = {}

    def step(model: Any, draw: Draw, state: State, value: Any, time: Any) -> State:
        given = stand_ins(static_model.kind, state, time)
        return model.step(given, _AnyWeather(value, time, read), draw)

    initial = call("initial", lambda model, draw: model.initial(draw))
    check_history(static_model.kind, {field.name: field.shape for field in initial.fields})
    history = history_fields(static_model.kind)
    state = tuple(Field(f.name, ()) if f.name in history else f for f in initial.fields)
    # A field written as 0 in `initial` is a real number as soon as a step makes it one.
    while True:
        stepped = call("step", step, placeholders(state), 0.0, 0)
        _check_same_state(static_model, state, stepped.fields)
        widened = tuple(
            old if old.discrete is None else new
            for old, new in zip(state, stepped.fields, strict=True)
        )
        if widened == state:
            break
        state = widened
    parts.append(list(read))
    # No update by a filter changes a history, so an output that read one could not be corrected.
    visible = tuple(field for field in state if field.name not in history)
    outputs = call("outputs", lambda m, draw, s: m.outputs(s), placeholders(visible))
    has_counts = any(draw.discrete is not None for draw in (*initial.draws, *stepped.draws))
    structure = Structure(
        static_model,
        _checked_outputs(static_model, outputs.fields),
        (*state, Field(INVALID, (), np.dtype(bool))) if has_counts else state,
        tuple(sorted(read)),
        initial.draws,
        stepped.draws,
        _settling(static_model, parts, state, outputs.fields),
    )
    return structure, initial.sds, stepped.sds


def _trace_curve(static_model: StaticModel, parts: list[Any]) -> Structure:
    names = _covariates(static_model)

    def evaluate(curve: Any, draw: Draw, time: Any, *values: Any) -> Any:
        return curve.outputs(time, *values)

    outputs = _call(static_model, parts, "outputs", evaluate, 0.0, *[0.0] * len(names))
    parts.extend(names)
    columns = (ROW_KEY, ROW_TIME, *names) if names else ()
    return Structure(static_model, _checked_outputs(static_model, outputs.fields), weather=columns)


def _covariates(static_model: StaticModel) -> tuple[str, ...]:
    names = getattr(static_model.kind, "covariates", ())
    if not (isinstance(names, tuple | list) and all(isinstance(name, str) for name in names)):
        raise InputError(
            f'{static_model.kind.__name__}.covariates must be a tuple of names, such as ("light",)'
        )
    return tuple(names)


def _settling(
    static_model: StaticModel,
    parts: list[Any],
    state: tuple[Field, ...],
    outputs: tuple[Field, ...],
) -> tuple[str, ...]:
    if getattr(static_model.kind, "settled", None) is Model.settled:
        return ()
    said = _call(
        static_model, parts, "settled", lambda m, draw, s: m.settled(s), placeholders(state)
    ).fields
    shapes = {field.name: field.shape for field in outputs}
    for name, shape, kind in said:
        if shapes.get(name) != shape or kind != np.dtype(bool):
            raise InputError(
                f"{static_model.kind.__name__}.settled: {name!r} must be an output, with true or "
                "false for each of its ranks"
            )
    return tuple(field.name for field in said if field.size > 1)


def placeholders(fields: tuple[Field, ...]) -> dict[str, jax.ShapeDtypeStruct]:
    """Shapes that stand for these fields while tracing."""
    return {
        name: jax.ShapeDtypeStruct(shape, float if discrete is None else discrete)
        for name, shape, discrete in fields
    }


class _TracedMethod(NamedTuple):
    fields: tuple[Field, ...]
    draws: tuple[Field, ...]
    sds: Jaxpr  # from the parameters, then the other inputs, to each draw's sd and then the rest


def _call(
    static_model: StaticModel,
    parts: list[Any],
    method: str,
    function: Callable[..., Any],
    *inputs: Any,
) -> _TracedMethod:
    """Trace one method, and add all that it computes to the `parts`."""
    fields: list[Field] = []
    draws: list[Field] = []
    names = (*static_model.parameters, *static_model.learned)

    def sds(values: list[Any], *inputs: Any) -> list[Any]:
        rest: list[Any] = []

        def choose(site: Site) -> Any:
            parts.append((site.name, site.law, site.shape))
            rest.extend((site.location, site.value(jnp.zeros(site.shape))))
            return rest[-1]

        draw = Draw(choose)
        model = static_model.build(dict(zip(names, values, strict=True)))
        returned = function(model, draw, *inputs)
        if not isinstance(returned, dict) or not returned:
            raise TypeError("it must return a dict of named numbers or arrays")
        for name, value in returned.items():
            array = jnp.asarray(value)
            rest.append(array)
            real = jnp.issubdtype(array.dtype, jnp.floating)
            fields.append(Field(name, array.shape, None if real else array.dtype))
        for site in draw.sites.values():
            draws.append(Field(site.name, site.shape, np.dtype(int) if site.is_discrete else None))
        return [site.scale for site in draw.sites.values()] + rest

    try:
        closed = jax.make_jaxpr(sds)([0.0] * len(names), *inputs)
    except Exception as error:
        raise InputError(_explain(error, static_model, method)) from error
    parts.extend([method, [field.name for field in fields], closed])
    return _TracedMethod(
        tuple(fields if method == "outputs" else sorted(fields)), tuple(draws), closed.jaxpr
    )


def _explain(error: Exception, static_model: StaticModel, method: str) -> str:
    """Point to the line of the model that failed, and say why in the modeller's terms."""
    code = getattr(getattr(static_model.kind, method), "__code__", None)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if code and frame.filename == code.co_filename]
    place = f"{own[-1].filename}, line {own[-1].lineno}: " if own else ""
    if isinstance(error, jax.errors.TracerBoolConversionError):
        cause = "Python's if, max and min cannot see a JAX value; use jnp.where or jnp.maximum"
    elif isinstance(error, jax.errors.JAXTypeError):
        cause = "math and numpy functions cannot take a JAX value; use those of jax.numpy"
    elif isinstance(error, InputError):
        cause = str(error)
    else:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return f"{place}{static_model.kind.__name__}.{method}: {cause}"


def _check_same_state(
    static_model: StaticModel, before: tuple[Field, ...], after: tuple[Field, ...]
) -> None:
    given, returned = ({field.name: field.shape for field in state} for state in (before, after))
    if given != returned:
        raise InputError(
            f"{static_model.kind.__name__}.step must return the fields and shapes of `initial`, "
            f"{given}, but returns {returned}"
        )


def _checked_outputs(static_model: StaticModel, outputs: tuple[Field, ...]) -> tuple[Field, ...]:
    for name, shape, _ in outputs:
        if len(shape) > 1:
            raise InputError(
                f"{static_model.kind.__name__}.outputs: {name!r} has shape {shape}, "
                "but an output is a scalar or a vector by rank"
            )
    return tuple(Field(name, shape) for name, shape, _ in outputs)
