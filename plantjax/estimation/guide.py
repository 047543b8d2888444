"""A Gaussian approximation to a season's noise given its data, at a cost linear in its length.

The mode of the noise is found by Gauss–Newton. Each iteration linearises the model along the
current path and solves the resulting linear-quadratic problem by a Riccati recursion (Bell 1994).
The solution is a feedback rule: each step's noise is Gaussian given the state reached so far.
Paths drawn by that rule correct their own drift, which a fixed Gaussian over all the noise cannot.

Model error is integrated out. The mean of its Kalman filter is then all that a visit passes on to
later ones, so that mean's deviation, which is followed linearly, is a further part of the state.

A quadratic cost of a deviation x is held as the matrix M of [x, 1]ᵀ M [x, 1] / 2.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from plantjax.core import discrepancy_filter
from plantjax.core.cloud import varying_fields
from plantjax.core.model import State
from plantjax.core.season import Season, Visit, unpack
from plantjax.core.structure import Field

_MOST_ITERATIONS = 40
_TOLERANCE = 1e-3  # in log density. The guide need not be exact: weights correct it.
_MOST_CELLS = 20_000_000  # in a season's Jacobians; a larger state gets the blind guide
_LARGE_STATE = 24
_SMALL = 8  # the size up to which a product fuses better written out than as a matmul


class Rule(NamedTuple):
    """noise = base + gain · [state − anchor, 1] + factor · shock, for standard normal shocks."""

    base: Float[Array, "*steps draws"]
    anchor: Float[Array, "*steps states"]
    gain: Float[Array, "*steps draws states+1"]
    factor: Float[Array, "*steps draws draws"]
    learning: Float[Array, "*steps errors states"]  # how a deviation moves the model error's mean


class Guide(NamedTuple):
    initial: Rule  # with no state to look at
    steps: Rule


class Path(NamedTuple):
    states: State
    initial_noise: Float[Array, " draws"]
    noise: Float[Array, "steps draws"]
    log_joint: Float[Array, ""]  # of the data and the noise, less the normals' constants


Noise = tuple[Float[Array, " draws"], Float[Array, "steps draws"]]


@partial(jax.jit, static_argnames="iterations")  # so that all programs share one trace
def find_guide(season: Season, iterations: int | None = None) -> Guide:
    """Iterate to convergence or, so as to be differentiable, a given number of times."""
    guide = _blind(season)
    if guide.steps.anchor.size * guide.steps.anchor.shape[1] > _MOST_CELLS:
        return guide

    class Search(NamedTuple):
        guide: Guide
        best: Array
        stride: Array
        turn: Array
        done: Array

    def improve(search: Search) -> Search:
        path = follow(season, search.guide, stride=search.stride)
        value = path.log_joint
        proposed, promise = _solve(season, path)
        better = (value > search.best) & jnp.isfinite(promise)
        hopeless = (search.stride < 1e-3) | (search.turn == 0)
        return Search(
            jax.tree.map(lambda new, old: jnp.where(better, new, old), proposed, search.guide),
            jnp.where(better, value, search.best),
            jnp.where(better, 1, search.stride / 3),
            search.turn + 1,
            jnp.where(better, promise < _TOLERANCE, hopeless) | (search.turn >= _MOST_ITERATIONS),
        )

    one = jnp.ones((), season.dtype)
    first = Search(guide, -jnp.inf * one, one, jnp.zeros((), int), jnp.zeros((), bool))
    if iterations:
        return jax.lax.fori_loop(0, iterations, lambda _, search: improve(search), first).guide
    return jax.lax.while_loop(lambda search: ~search.done, improve, first).guide


def follow(season: Season, guide: Guide, shocks: Noise | None = None, stride: Any = 1.0) -> Path:
    """The path that these shocks give; with none, the guide's mode.

    `stride` shortens the move from each rule's `base`, for a line search.
    """
    states, first, noise, squares = _walk(season, guide, shocks, stride)
    density = season.log_density_of(season.at_visits(states))
    return Path(states, first, noise, density - squares / 2)


def likeliest_states(season: Season) -> State:
    """The most probable path, given the data."""
    return _walk(season, find_guide(season), None, 1.0)[0]


def _walk(
    season: Season, guide: Guide, shocks: Noise | None, stride: Any
) -> tuple[State, Array, Array, Array]:
    draws, moving = season.structure.step_draws, _moving(season)
    pushes = [rule.base + stride * rule.gain[..., -1] for rule in guide]
    if shocks is not None:
        pushes = [
            push + _times(r.factor, z) for push, r, z in zip(pushes, guide, shocks, strict=True)
        ]

    # Draws stay apart in the loop, because XLA would join them in a layout that does not vectorise.
    def advance(carry: tuple[State, Array, Array], row: tuple[Any, ...]) -> tuple[tuple, tuple]:
        (state, learnt, squares), (time, push, anchor, gain, learning) = carry, row
        away = [state[name].ravel() - at.ravel() for name, at in unpack(moving, anchor).items()]
        fields = moving
        if len(learnt):
            fields, away = (*moving, Field("model error", learnt.shape)), [*away, learnt]
            learnt += _times(learning, jnp.concatenate(away))
        noise = {}
        for name, block in unpack(draws, gain[:, :-1]).items():
            pulls = unpack(fields, block.reshape(push[name].size, -1).T).values()
            turns = (_times(p.reshape(len(x), -1).T, x) for p, x in zip(pulls, away, strict=True))
            noise[name] = push[name] + sum(turn.reshape(push[name].shape) for turn in turns)
            squares += (noise[name] ** 2).sum()
        return (season.step_or_wait(state, time, noise), learnt, squares), (state, noise)

    first, later = pushes[0], jax.vmap(partial(unpack, draws))(pushes[1])
    rows = season.clock, later, guide.steps.anchor, guide.steps.gain, guide.steps.learning
    start = season.initial(first), jnp.zeros(_errors(season), season.dtype), (first**2).sum()
    (*_, squares), (states, noise) = jax.lax.scan(
        jax.checkpoint(advance, prevent_cse=False), start, rows
    )
    columns = [noise[field.name].reshape(len(season.clock), -1) for field in draws]
    return states, first, jnp.concatenate([pushes[1][:, :0], *columns], axis=1), squares


def log_weight(season: Season, guide: Guide, initial_shock: Array, shocks: Array) -> Array:
    """log p(data, noise) − log q(noise), for the noise that the guide makes of these shocks."""
    widths = sum(jnp.log(jnp.diagonal(rule.factor, axis1=-2, axis2=-1)).sum() for rule in guide)
    squares = (initial_shock**2).sum() + (shocks**2).sum()
    return follow(season, guide, (initial_shock, shocks)).log_joint + squares / 2 + widths


def _blind(season: Season) -> Guide:
    """The guide that ignores the data: the model's own noise."""

    def rule(draws: int, states: int, *steps: int) -> Rule:
        shapes = (draws,), (states,), (draws, states + 1), (_errors(season), states)
        base, anchor, gain, learning = (jnp.zeros(steps + shape, season.dtype) for shape in shapes)
        identity = jnp.broadcast_to(jnp.eye(draws, dtype=season.dtype), (*steps, draws, draws))
        return Rule(base, anchor, gain, identity, learning)

    initial, step = season.structure.noise_sizes
    states = sum(field.size for field in _moving(season)) + _errors(season)
    return Guide(rule(initial, 0), rule(step, states, len(season.clock)))


def _solve(season: Season, path: Path) -> tuple[Guide, Array]:
    """The guide of the model linearised along a path, and the gain that its mode promises."""

    def moved(state: State, vector: Array) -> State:
        return state | unpack(_moving(season), vector)

    def visit_cost(state: State, visit: Visit) -> Array:
        return _cost(
            *season.linearised(
                lambda vector: season.outputs(moved(state, vector)), _flat(season, state), visit
            )
        )

    def back(
        future: Array, inputs: tuple[State, Array, Array, Array, Array]
    ) -> tuple[Array, tuple]:
        state, time, noise, cost, learning = inputs

        def step(noise: Array, vector: Array) -> Array:
            stepped = season.step_or_wait(moved(state, vector), time, noise)
            if not len(learning):
                return _flat(season, stepped)
            return _flat(season, stepped, vector[-len(learning) :] + _times(learning, vector))

        present, rule = _eliminate(future, step, noise, _flat(season, state))
        return present + cost, rule

    def by_step(by_visit: Array) -> Array:
        return jax.ops.segment_sum(
            by_visit, season.times, len(season.clock), indices_are_sorted=True
        )

    visited = season.at_visits(path.states)
    anchors = jax.vmap(lambda state: _flat(season, state))(path.states)
    if season.structure.discrepancy:
        costs, learning = map(by_step, _with_model_error(season, visited))
    else:
        costs = by_step(jax.vmap(visit_cost)(visited, season.measurements))
        learning = jnp.zeros((len(anchors), 0, anchors.shape[1]), season.dtype)
    inputs = (path.states, season.clock, path.noise, costs, learning)
    future, rules = jax.lax.scan(back, jnp.zeros_like(costs[0]), inputs, reverse=True)
    left, rule = _eliminate(
        future, lambda noise: _flat(season, season.initial(noise)), path.initial_noise
    )
    guide = Guide(
        Rule(path.initial_noise, anchors[0, :0], rule[0], rule[1], learning[0, :, :0]),
        Rule(path.noise, anchors, rules[0], rules[1], learning),
    )
    return guide, -left[0, 0] / 2


def _cost(slopes: Array, gradient: Array) -> Array:
    """Of a log density with this gradient, and the Gauss–Newton curvature slopesᵀ slopes."""
    hessian = _product(slopes.T, slopes)
    return jnp.block([[hessian, -gradient[:, None]], [-gradient, jnp.zeros(1, gradient.dtype)]])


def _with_model_error(season: Season, visited: State) -> tuple[Array, Array]:
    """Each visit's cost, from its innovations, and its `Rule.learning`."""

    def outputs(state: State, vector: Array) -> Any:
        return season.outputs(state | unpack(_moving(season), vector))

    def whole(vectors: Array) -> tuple[Array, Any]:
        estimates, densities, _ = discrepancy_filter.filtered(
            season, jax.vmap(outputs)(visited, vectors)
        )
        return sum((own.sum() for own in densities.values()), 0 * vectors.sum()), estimates

    def of_visit(state: State, vector: Array, before: Any, time: Array, visit: Visit) -> Any:
        def responses(vector: Array) -> tuple[Array, Array]:
            given = before._replace(mean=before.mean + vector[-len(before.mean) :])
            after = discrepancy_filter.assimilated(
                season, given, time, outputs(state, vector), visit
            )
            _, slope, precision = after.steps.innovation
            usable = precision > 1e-30
            scores = jnp.where(usable, slope * jax.lax.rsqrt(jnp.where(usable, precision, 1)), 0)
            return scores, after.estimate.mean - given.mean

        return jax.jacfwd(responses)(vector)

    vectors = jax.vmap(partial(_flat, season))(visited)
    gradients, after = jax.grad(whole, has_aux=True)(vectors)
    first = discrepancy_filter.unstarted(season)
    before = jax.tree.map(lambda one, rest: jnp.concatenate([one[None], rest[:-1]]), first, after)
    slopes, learning = jax.vmap(of_visit)(
        visited, vectors, before, season.times, season.measurements
    )
    return jax.vmap(_cost)(slopes, gradients), learning


def _eliminate(
    future: Array, step: Callable[..., Array], noise: Array, *state: Array
) -> tuple[Array, tuple[Array, Array]]:
    """Minimise the cost of the next state and of one step's noise over that noise.

    This gives the cost of the present state, and the rule's `gain` and `factor`.
    """
    inputs = jnp.concatenate([noise, *state])

    def stepped(inputs: Array) -> Array:
        return step(*jnp.split(inputs, [len(noise)] * len(state)))

    if len(future) > _LARGE_STATE:  # where the Jacobian is sparse, never forming it saves a power
        pull = jax.vjp(stepped, inputs)[1]
        # Backwards, a branch that is masked out can still give NaN. Any guide is a valid one.
        times = jax.vmap(lambda column: jnp.nan_to_num(pull(column)[0]), 1, 1)
    else:
        times = partial(_product, jax.jacfwd(stepped)(inputs).T)

    def pulled(rows: Array) -> Array:
        return jnp.concatenate([times(rows[:-1]), rows[-1:]])

    joint = pulled(pulled(future).T)
    draws, size = len(noise), len(joint)
    last = jnp.eye(size, dtype=noise.dtype)[-1]
    own = jnp.eye(draws, size, dtype=noise.dtype) + noise[:, None] * last
    joint += _product(own.T, own) - (noise**2).sum() * jnp.outer(last, last)
    factor = _inverse_root(joint[:draws, :draws])
    half = _product(factor.T, joint[:draws, draws:])
    return joint[draws:, draws:] - _product(half.T, half), (-_product(factor, half), factor)


def _inverse_root(matrix: Array) -> Array:
    """The upper triangular F with F Fᵀ = matrix⁻¹. A library call at every step would not fuse."""
    size = len(matrix)
    places = jnp.arange(size)

    def eliminate(column: Array | int, both: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, root = both
        pivot = matrix[column, column]
        ratio = jnp.where(places > column, matrix[column] / pivot, 0)
        scale = jnp.where(places == column, jax.lax.rsqrt(pivot), 1)
        return matrix - matrix[:, column, None] * ratio, (
            root - root[:, column, None] * ratio
        ) * scale

    both = matrix, jnp.eye(size, dtype=matrix.dtype)
    if size > _SMALL:
        return jax.lax.fori_loop(0, size, eliminate, both)[1]
    for column in range(size):
        both = eliminate(column, both)
    return both[1]


def _product(left: Array, right: Array) -> Array:
    return left @ right if len(right) > _SMALL else (left[:, :, None] * right).sum(1)


def _times(matrix: Array, vector: Array) -> Array:
    if vector.shape[-1] > _SMALL:
        return jnp.matvec(matrix, vector)
    terms = (matrix[..., place] * vector[..., place, None] for place in range(vector.shape[-1]))
    return sum(terms, jnp.zeros(matrix.shape[:-1], matrix.dtype))


def _errors(season: Season) -> int:
    """How many outputs have model error."""
    discrepancy = season.structure.discrepancy
    return len(discrepancy.outputs) if discrepancy else 0


def _flat(season: Season, state: State, learnt: Array | None = None) -> Array:
    """The moving fields, and then the deviation of the model error's mean."""
    parts = [state[field.name].ravel() for field in _moving(season)]
    if errors := _errors(season):
        parts.append(jnp.zeros(errors, season.dtype) if learnt is None else learnt)
    return jnp.concatenate(parts) if parts else jnp.zeros(0, season.dtype)


def _moving(season: Season) -> tuple[Field, ...]:
    """The real-valued state fields that noise reaches."""
    varying = varying_fields(season.structure)
    return tuple(f for f in season.structure.state if f.name in varying and f.discrete is None)
