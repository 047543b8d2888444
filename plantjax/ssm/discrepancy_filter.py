"""The Kalman filter and smoother of one unit's model error, given the model's outputs.

The standardised model error u is a stationary Gaussian process: see `core.discrepancy`.

1. Predict: up to the next observation time, the estimate of u decays towards its stationary
   distribution.
2. Update: condition it on the observed values one at a time, at a cost linear in their number.
3. Smooth: go backwards by the modified Bryson–Frazier recursion (Bierman 1977). It inverts
   nothing, so an error sd of 0 is allowed.

A measurement error has the spread that it has at the model's prediction. With normal, combined and
log-normal errors the recursion is then exact. Departure: after a censored value, a count or a value
with a Student error, the estimate is the Gaussian with the right mean and variance (assumed-density
filtering). For a negative binomial, binomial or censored count, those two are approximate.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from plantjax.core.discrepancy import CORRELATION, DAYS, Discrepancy
from plantjax.core.error_laws import Innovation, Law
from plantjax.core.model import Outputs
from plantjax.ssm.observation_model import Key, Observation, ObservationModel


class DiscrepancyEstimate(NamedTuple):
    """The Gaussian distribution of u at a time."""

    mean: Float[Array, " outputs"]
    covariance: Float[Array, "outputs outputs"]
    time: Array
    started: Array  # 0 before any observation, when the rest is not read


class Equation(NamedTuple):
    """distance = loading · u + error, for the measurements of one observation."""

    law: Law
    observed: Float[Array, " width"]
    distance: Float[Array, " width"]
    loading: Float[Array, "width outputs"]
    noise: Float[Array, " width"]  # the error's variance
    used: Bool[Array, " width"]
    impossible: Bool[Array, " width"]  # whatever u is, as a mass is under a prediction of 0
    above: Bool[Array, " width"] | None


class KalmanUpdate(NamedTuple):
    """What one measurement did to the estimate."""

    loading: Float[Array, " outputs"]
    cross: Float[Array, " outputs"]  # covariance · loading
    innovation: Innovation


class FilteredDiscrepancy(NamedTuple):
    estimate: DiscrepancyEstimate  # after the observation
    log_densities: dict[str, Array]  # by output
    steps: KalmanUpdate  # with a row for each measurement


def unstarted(ssm: ObservationModel) -> DiscrepancyEstimate:
    size, zero = len(_discrepancy(ssm).outputs), jnp.zeros((), ssm.dtype)
    mean, covariance = jnp.zeros(size, ssm.dtype), jnp.zeros((size, size), ssm.dtype)
    return DiscrepancyEstimate(mean, covariance, zero, zero)


def advanced(
    ssm: ObservationModel, estimate: DiscrepancyEstimate, time: Array
) -> DiscrepancyEstimate:
    """The estimate at a later time."""
    time, identity = time.astype(ssm.dtype), jnp.eye(len(estimate.mean), dtype=ssm.dtype)
    kept = estimate.started * _persistence(ssm, time - estimate.time)
    stationary = identity + ssm.values[CORRELATION] * (1 - identity)
    if kept.ndim:
        is_event = _discrepancy(ssm).is_event[:-1]
        stationary = jnp.where(is_event | is_event[:, None], identity, stationary)
    both = _of_pairs(kept)
    covariance = both * estimate.covariance + (1 - both) * stationary
    return DiscrepancyEstimate(kept * estimate.mean, covariance, time, jnp.ones_like(time))


def assimilated(
    ssm: ObservationModel,
    estimate: DiscrepancyEstimate,
    time: Array,
    outputs: Outputs,
    observation: Observation,
) -> FilteredDiscrepancy:
    """The estimate after one observation, and the log density of it given the earlier ones."""
    return _updated(ssm, estimate, time, _equations(ssm, outputs, observation))


def filtered(ssm: ObservationModel, at_times: Outputs, last: int = -1) -> FilteredDiscrepancy:
    """Every observation in turn, given the outputs at each. The arrays have a row for each.

    Of each group of correlated errors, the member at the position `last` is given all the others.
    """

    def update(
        estimate: DiscrepancyEstimate, inputs: Any
    ) -> tuple[DiscrepancyEstimate, FilteredDiscrepancy]:
        after = _updated(ssm, estimate, *inputs)
        return after.estimate, after

    equations = jax.vmap(partial(_equations, ssm, last=last))(at_times, ssm.measurements)
    return jax.lax.scan(update, unstarted(ssm), (ssm.times, equations))[1]


def log_likelihood(ssm: ObservationModel, at_times: Outputs) -> Array:
    """The log density of the data, with the model error integrated out."""
    densities = filtered(ssm, at_times).log_densities.values()
    return sum((own.sum() for own in densities), jnp.zeros((), ssm.dtype))


def marginals(ssm: ObservationModel, estimate: DiscrepancyEstimate) -> tuple[Array, Array]:
    """The mean and the sd of each entry of u, that of the unmeasured outputs included."""
    mean, covariance, shared = estimate.mean, estimate.covariance, ssm.values[CORRELATION]
    if (is_event := _discrepancy(ssm).is_event[:-1]).any():
        mean, covariance = mean[~is_event], covariance[~is_event][:, ~is_event]
    count = len(mean)
    slope = shared / (1 + (count - 1) * shared)
    others = 1 - count * shared * slope + slope**2 * covariance.sum()
    variances = jnp.append(jnp.diagonal(estimate.covariance), others)
    means = jnp.append(estimate.mean, slope * mean.sum())
    return means, jnp.sqrt(jnp.maximum(variances, 0))


def smoothed(ssm: ObservationModel, at_times: Outputs, times: Array) -> tuple[Array, Array]:
    """The `marginals` at these times, given all of the unit's measurements."""
    estimates, _, steps = filtered(ssm, at_times)
    dates = ssm.times.astype(ssm.dtype)
    (scores, informations), _ = _backward(ssm, steps)

    def at(time: Array) -> tuple[Array, Array]:
        passed = (dates <= time).sum()
        last = jax.tree.map(lambda table: table[jnp.maximum(passed - 1, 0)], estimates)
        now = advanced(ssm, last._replace(started=last.started * (passed > 0)), time)
        coming = jnp.minimum(passed, len(dates) - 1)
        cross = (passed < len(dates)) * _persistence(ssm, dates[coming] - time) * now.covariance
        taken = jax.vmap(_times, (None, 0))(
            cross, jax.vmap(_times, (None, 0))(informations[coming], cross)
        )
        mean = now.mean + _times(cross, scores[coming])
        return marginals(ssm, now._replace(mean=mean, covariance=now.covariance - taken))

    return jax.vmap(at)(times.astype(ssm.dtype))


def log_densities_given_others(ssm: ObservationModel, at_times: Outputs) -> dict[Key, Array]:
    """Each measurement's log density given all the unit's others, laid out as its `measurements`.

    These are the deletion residuals of de Jong (1989). They need a measurement that no other
    equation holds, so with correlated errors the filter runs once with each member last.
    """
    keys = [key for kind in _kinds(ssm) for key in kind]
    ends = np.cumsum([ssm.measurements[key].value.shape[-1] for key in keys], dtype=int)
    positions = {key: (ssm.error(key).group or key[:1]).index(key[0]) for key in keys}
    found = {}
    for last in sorted(set(positions.values())):
        steps = filtered(ssm, at_times, last).steps
        densities = steps.innovation.log_density + _backward(ssm, steps)[1]
        tables = zip(keys, jnp.split(densities, ends, axis=1), strict=False)
        found |= {key: table for key, table in tables if positions[key] == last}
    return found


def _backward(ssm: ObservationModel, steps: KalmanUpdate) -> tuple[tuple[Array, Array], Array]:
    """What each observation and all later ones say of u at its date, as a score and an information.

    Also what each measurement's log density gains if the later ones are given too.
    """

    def before_step(
        later: tuple[Array, Array], step: KalmanUpdate
    ) -> tuple[tuple[Array, Array], Array]:
        (score, information), (loading, cross, (_, slope, precision)) = later, step
        moved = _times(information, cross)
        pull, curvature = (cross * score).sum(), (cross * moved).sum()
        own = precision + precision**2 * curvature
        mixed = precision * jnp.outer(loading, moved)
        information += own * jnp.outer(loading, loading) - mixed - mixed.T
        earlier = score + loading * (slope - precision * pull), information
        # An outlier with a Student error has a negative precision, which may leave no variance.
        ratio = 1 + precision * curvature
        squares = slope**2 * curvature + 2 * slope * pull - precision * pull**2
        return earlier, jnp.where(ratio > 0, (jnp.log(ratio) + squares / ratio) / 2, 0)

    def before_observation(
        later: tuple[Array, Array], inputs: tuple[Array, KalmanUpdate]
    ) -> tuple[Any, Any]:
        kept = _persistence(ssm, inputs[0])
        later = kept * later[0], _of_pairs(kept) * later[1]
        earlier, gains = jax.lax.scan(before_step, later, inputs[1], reverse=True)
        return earlier, (earlier, gains)

    dates = ssm.times.astype(ssm.dtype)
    gaps = jnp.diff(dates, append=dates[-1])
    return jax.lax.scan(before_observation, unstarted(ssm)[:2], (gaps, steps), reverse=True)[1]


def _discrepancy(ssm: ObservationModel) -> Discrepancy:
    assert ssm.structure.discrepancy
    return ssm.structure.discrepancy


def _persistence(ssm: ObservationModel, gap: Array) -> Array:
    """One number or, if there are events, one for each output."""
    return _discrepancy(ssm).but_for_events(jnp.exp(-abs(gap) / ssm.values[DAYS]), 1, -1)


def _of_pairs(kept: Array) -> Array:
    return jnp.outer(kept, kept) if kept.ndim else kept**2


def _times(matrix: Array, vector: Array) -> Array:
    """Written out, because a matrix product this small would not fuse."""
    return sum(
        (matrix[:, at] * vector[at] for at in range(1, len(vector))), matrix[:, 0] * vector[0]
    )


def _kinds(ssm: ObservationModel) -> list[list[Key]]:
    """The measurements by kind of distribution, so that a program holds each formula once.

    Censored values go last, since a correlated one is given all the measured ones on its row.
    """
    kinds: dict[Any, list[Key]] = {}
    for key in sorted(ssm.measurements, key=lambda key: key[1]):
        one_sided = ssm.measurements[key].above is None
        kinds.setdefault((ssm.error(key).law, key[1], one_sided), []).append(key)
    return list(kinds.values())


def _equations(
    ssm: ObservationModel, outputs: Outputs, observation: Observation, last: int = -1
) -> list[Equation]:
    """For each kind, the equations of its measurements end to end."""
    discrepancy, laws, equations = _discrepancy(ssm), ssm.laws_of(observation), {}
    identity = jnp.eye(len(discrepancy.outputs), dtype=ssm.dtype)
    for key, predicted in ssm.predictions(outputs, observation).items():
        (output, censored), law = key, laws[key]
        observed, _, present, above, _ = observation[key]
        used = present & (predicted > 0) if law.logged else present
        predicted = jnp.where(used, predicted, 1)
        if output in discrepancy.outputs:
            scale = discrepancy.scale(ssm.values, output, predicted)
            place = discrepancy.outputs.index(output)
        else:  # an event whose estimated sd holds its model error
            scale, place = jnp.zeros_like(predicted), 0
        equations[key] = Equation(
            law=jax.tree.map(partial(jnp.full, observed.shape), law),
            observed=observed,
            distance=law.distance(observed, predicted),
            loading=scale[:, None] * identity[place],
            noise=jnp.where(used, law.variance(predicted), 1),
            used=used,
            impossible=present & ~used & (not censored if above is None else above),
            above=above,
        )
    equations = _decorrelated(ssm, equations, last)
    return [_joined(*(equations[key] for key in keys)) for keys in _kinds(ssm)]


def _joined(*trees: Any) -> Any:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *trees)


def _decorrelated(
    ssm: ObservationModel, equations: dict[Key, Equation], last: int
) -> dict[Key, Equation]:
    """Each correlated measurement's equation, given the errors of the others on its row."""
    paired = {key: own for key, own in equations.items() if ssm.error(key).group}
    if not paired:
        return equations
    used = {key: own.used for key, own in paired.items()}
    sds = {key: jnp.sqrt(own.noise) for key, own in paired.items()}

    def remaining(terms: dict[Key, Array]) -> dict[Key, Array]:
        given = ssm.conditionals({key: terms[key] / sds[key] for key in terms}, used, last)
        return {key: terms[key] - sds[key] * given[key].mean for key in terms}

    distances = remaining({key: own.distance for key, own in paired.items()})
    loadings = jax.vmap(remaining, 1, 1)({key: own.loading for key, own in paired.items()})
    given = ssm.conditionals(distances, used, last)
    return equations | {
        key: own._replace(
            distance=distances[key], loading=loadings[key], noise=own.noise * given[key].variance
        )
        for key, own in paired.items()
    }


def _updated(
    ssm: ObservationModel, estimate: DiscrepancyEstimate, time: Array, equations: list[Equation]
) -> FilteredDiscrepancy:
    estimate = advanced(ssm, estimate, time)
    densities: dict[str, Any] = {}
    none = jnp.zeros((0, len(estimate.mean)), ssm.dtype)
    steps = [KalmanUpdate(none, none, Innovation(*[none[:, 0]] * 3))]
    for keys, rows in zip(_kinds(ssm), equations, strict=True):
        # Recomputing a step for the gradient is quicker than storing it, and smaller to compile.
        condition = jax.checkpoint(partial(_condition, keys[0][1]), prevent_cse=False)
        estimate, own = jax.lax.scan(condition, estimate, rows)
        steps.append(own)
        ends = np.cumsum([ssm.measurements[key].value.shape[-1] for key in keys])
        for (output, _), terms in zip(
            keys, jnp.split(own.innovation.log_density, ends[:-1]), strict=True
        ):
            densities[output] = densities.get(output, 0) + terms.sum()
    return FilteredDiscrepancy(estimate, densities, _joined(*steps))


def _condition(
    censored: bool, estimate: DiscrepancyEstimate, equation: Equation
) -> tuple[DiscrepancyEstimate, KalmanUpdate]:
    """One measurement."""
    mean, covariance = estimate.mean, estimate.covariance
    law, observed, distance, loading, noise, used, impossible, above = equation
    cross = _times(covariance, loading)
    shift, variance = _times(jnp.stack([mean, cross]), loading)
    convolved = partial(law.convolved_censored, above=above) if censored else law.convolved
    found = convolved(observed, distance - shift, noise, jnp.maximum(variance, 0))
    density, slope, precision = (jnp.where(used, part, 0).astype(mean.dtype) for part in found)
    after = estimate._replace(
        mean=mean + cross * slope, covariance=covariance - precision * jnp.outer(cross, cross)
    )
    return after, KalmanUpdate(
        loading, cross, Innovation(jnp.where(impossible, -jnp.inf, density), slope, precision)
    )
