"""Small problems whose posteriors are known exactly."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import stats

import plantjax as pj
from plantjax.core.parameter_ids import ParameterId
from plantjax.core.priors import Prior
from plantjax.core.space import Coordinate, Space


class Line(pj.Curve):
    level: float = pj.parameter(5.0)
    slope: float = pj.parameter(0.0)

    def outputs(self, time):
        return {"size": self.level + self.slope * time}


LINE_PRIORS = {"level": {"prior": "normal(5, 2)"}, "slope": {"prior": "normal(0, 1)"}}


def line_problem(times, sizes, parameters=LINE_PRIORS, sd=1):
    table = pd.DataFrame({"time": times, "size": sizes})
    errors = {"size": {"law": "normal", "sd": sd}}
    return pj.Problem(Line(), table, parameters=parameters, errors=errors)


def line_posterior(times, sizes):
    """The mean, the covariance and the log evidence, by conjugacy."""
    design = np.column_stack([np.ones(len(times)), times])
    mean, covariance = np.array([5.0, 0]), np.diag([4.0, 1])
    total = design @ covariance @ design.T + np.eye(len(times))
    gain = covariance @ design.T @ np.linalg.inv(total)
    evidence = stats.multivariate_normal(design @ mean, total).logpdf(sizes)
    return mean + gain @ (sizes - design @ mean), covariance - gain @ design @ covariance, evidence


def space_of(units=1, **priors):
    parsed = {name: Prior.parse(text) for name, text in priors.items()}
    coordinates = [
        Coordinate(ParameterId(name), float(p.quantile(0.5)), p.lower, p.upper, p)
        for name, p in parsed.items()
    ]
    return Space.of(coordinates, np.tile(np.arange(len(priors)), (units, 1)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Awkward:
    """A skewed ridge in a rate and a shift. Its numbers alone give it a wall or a second peak."""

    wall: float = np.inf  # the rate above which it is NaN
    curvature: float = 1.0
    twin: float = 0.0  # the height of a peak at minus the shift
    sd: float = 0.5

    def __call__(self, unit, values):
        rate, shift = values
        aim = 1.5 + self.curvature * (rate - 1)
        peaks = jnp.array([shift - aim, shift + aim]) / self.sd
        fit = jax.nn.logsumexp(-(peaks**2) / 2 + jnp.log(jnp.array([1, self.twin])))
        return jnp.where(rate > self.wall, jnp.nan, fit + 2 * jnp.log(rate) - rate)

    def exact(self):
        """The means, the sds and the log evidence under `AWKWARD_SPACE`, by quadrature."""
        top = min(self.wall, 12)
        rate, shift = np.meshgrid((np.arange(500) + 0.5) * top / 500, np.linspace(-12, 12, 1201))
        aim = 1.5 + self.curvature * (rate - 1)
        peaks = [np.exp(-(((shift - sign * aim) / self.sd) ** 2) / 2) for sign in (1, -1)]
        prior = stats.gamma(2).pdf(rate) * stats.norm(0, 2).pdf(shift)
        mass = (
            prior * (peaks[0] + self.twin * peaks[1]) * rate**2 * np.exp(-rate) * top / 500 * 0.02
        )
        return *moments([rate, shift], mass), np.log(mass.sum())


AWKWARD_SPACE = space_of(rate="gamma(2, 1)", shift="normal(0, 2)")


def moments(grids, mass):
    means = np.array([np.average(grid, weights=mass) for grid in grids])
    squares = np.array([np.average(grid**2, weights=mass) for grid in grids])
    return means, np.sqrt(squares - means**2)


def assert_matches(mean, sd, true_mean, true_sd, within=0.07):
    """An ESS of 4,000 leaves a mean an error of 0.016 sd, so the default is over four of those."""
    np.testing.assert_array_less(abs(np.asarray(mean) - true_mean), within * np.asarray(true_sd))
    np.testing.assert_array_less(abs(np.asarray(sd) - true_sd), within * np.asarray(true_sd))
