"""The age classes of the leaves, as a queue.

Each day adds a class, and leaves die from the oldest class on. The manual keeps the mass, the area
and the age of every class, so a day costs more as the season goes on. Running totals give the same
numbers: the classes born up to a time have the total mass and area of that time, and the age of a
class is the clock less the clock at its birth.

| history | unit | meaning |
|---|---|---|
| leaf_ageing | days | the clock's advance on the day that has just ended |
| leaf_clock | days | the physiological age of the first class |
| born_mass, born_area | kg/ha, ha/ha | all the leaves so far |
| dead_mass, dead_area | kg/ha, ha/ha | those of them that have died |

In the exact mode a class is born at the end of its day, and dies of age all at once. In the
continuous mode it is born, and so dies, evenly across a day.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from plantjax.core.history import History
from plantjax.core.model import State
from plantjax.models.wofost.process import once, ratio

HISTORY = ("leaf_ageing", "leaf_clock", "born_mass", "born_area", "dead_mass", "dead_area")
_FIRST_CLASS = 0.5  # days of age, across which the initial leaves die in the continuous mode
_TIE = 1e-9  # days


class Foliage(NamedTuple):
    mass: Array  # kg/ha
    area: Array  # ha/ha


def initial(first: Foliage) -> State:
    return dict.fromkeys(HISTORY, 0.0) | {"born_mass": first.mass, "born_area": first.area}


def older(state: State, ageing: Array) -> State:
    return {"leaf_ageing": ageing, "leaf_clock": state["leaf_clock"].last + ageing}


def aged(state: State, span: Array | float, exact: bool) -> Array:
    """The mass of all the classes, dead or alive, that are older than the span this morning."""
    clock, born = state["leaf_clock"], state["born_mass"]
    if exact:
        count = _count_older(clock, state["leaf_ageing"], span)
        return jnp.where(count > 0, born.at(count - 1), 0)
    # Half a day's ageing less, so that a class dies at the same mean age in both modes.
    birth = once(clock.last - state["leaf_ageing"].last / 2 - span)
    return _interpolated(birth, clock, born, -_FIRST_CLASS)


def advanced(
    state: State, living: Foliage, aged: Array, stress: Array, growing: Array, new: Foliage
) -> tuple[Foliage, State]:
    """What today's deaths leave of the `living`, and the totals with those and the `new` class.

    `stress` is the share of the mass that stress would kill in a whole day. Death is the larger of
    that and death by age, and not their sum.
    """
    born = Foliage(state["born_mass"].last, state["born_area"].last)
    dead = Foliage(state["dead_mass"].last, state["dead_area"].last)
    dying = growing * jnp.maximum(stress * (born.mass - dead.mass), aged - dead.mass)
    gone = once(dead.mass + dying)
    some_live = gone < born.mass
    area_gone = _interpolated(gone, state["born_mass"], state["born_area"], 0)
    later = Foliage(
        jnp.where(some_live, gone, born.mass), jnp.where(some_live, area_gone, born.area)
    )

    later = once(later)
    left, totals = [], {}
    for name, own, added, total, before, after in zip(
        Foliage._fields, living, new, born, dead, later, strict=True
    ):
        left.append(own * jnp.clip(ratio(total - after, total - before), 0, 1))
        # The queue's scale differs from the crop's once a filter has changed the living leaves.
        totals[f"born_{name}"] = total + added * _scale(total - before, own)
        totals[f"dead_{name}"] = after
    return once(Foliage(*left)), totals


def _scale(in_queue: Array, living: Array) -> Array:
    """The queue's amount for each unit of the crop's. Rounding hides it once nearly all is dead."""
    known = (in_queue > 1e-9) & (living > 1e-9)
    return jnp.where(known, in_queue / jnp.where(known, living, 1), 1)


def _interpolated(at: Array, x: History, y: History, origin: float) -> Array:
    """y at a value of x. It rises from 0 at the `origin` of x, before their first values."""
    count = x.count_below(at)
    x_before = jnp.where(count > 0, x.at(count - 1), origin)
    y_before = jnp.where(count > 0, y.at(count - 1), 0)
    share = ratio(at - x_before, x.at(count) - x_before)
    return y_before + jnp.where(share > 0, share, 0) * (y.at(count) - y_before)


def _count_older(clock: History, ageing: History, span: Array | float) -> Array:
    """How many classes are strictly older than the span.

    Temperatures are given to a few digits, so an age can be exactly the span, and then rounding
    decides. The age of such a class is added up day by day, as PCSE does it.
    """
    birth = clock.last - span
    count = clock.count_below(birth - _TIE)
    with_ties = clock.count_below(birth + _TIE)

    def add_day(sums: tuple[Array, Array]) -> tuple[Array, Array]:
        time, age = sums
        return time + 1, age + jax.lax.stop_gradient(ageing.at(time + 1))

    start = jnp.where(with_ties > count, count, clock.time), jnp.zeros_like(clock.last)
    age = jax.lax.while_loop(lambda sums: sums[0] < clock.time, add_day, start)[1]
    return jnp.where(age > span, with_ties, count)
