"""Standard errors from the observed information, carried to the reported parameters."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from plantjax.core.parameter_ids import ParameterId
from plantjax.core.space import Coordinate, Space
from plantjax.estimation.checking.intervals import ESTIMATED, ON_BOUND, UNIDENTIFIED
from plantjax.estimation.curvature import Curvature, information
from plantjax.estimation.objective import Objective
from plantjax.ssm.outcome import Estimates
from plantjax.trees.coordinates import ParameterGroup, TreeCoordinates, flattened, groups_of
from plantjax.trees.model import TreeInferenceProblem, TreeModels

NO_DATA = "no data"
_STEP = 1e-4
_MIN_INFORMATION = 0.02  # for a probability near 0, about how many vertices it accounts for
_MAX_UNCONSTRAINED_SD = 10.0  # an unconstrained sd beyond which an interval is the whole range
_NEAR = 1e-3


def wald_estimates(
    inference: TreeInferenceProblem, model: TreeModels, groups: Sequence[ParameterGroup]
) -> Estimates:
    """Wald intervals by the delta method, on the logit or log scale.

    A parameter that is on its bound is held there.
    """
    parameterisation = TreeCoordinates.of(inference, model, groups)
    objective = _objective(parameterisation, groups)
    space = objective.space
    point = space.unconstrain(space.start)
    observed = information(objective, point, np.full(len(space), _STEP))

    informed = np.repeat([g.informed for g in groups], [g.dof for g in groups])
    moving = np.flatnonzero(informed)
    bounded = np.isfinite(space.lower[moving])
    moving = moving[(np.diag(observed)[moving] > _MIN_INFORMATION) | ~bounded]
    covariance = Curvature.of(observed[np.ix_(moving, moving)]).covariance

    quantities = [member for group in groups for member in group.members]
    places = [quantity.places[0] for quantity in quantities]
    jacobian = np.zeros((len(places), len(moving)))
    for column, step in enumerate(_STEP * np.eye(len(space))[moving]):
        above, below = (
            parameterisation.layout.flat(space.constrain(point + s))[places] for s in (step, -step)
        )
        jacobian[:, column] = (above - below) / (2 * _STEP)
    sd = np.sqrt(((jacobian @ covariance) * jacobian).sum(1))

    value = flattened(model)[places]
    ranges = [Coordinate(ParameterId(q.name), 1.0, q.lower, q.upper) for q in quantities]
    own = Space.of(ranges, np.arange(len(ranges))[None])
    centre = own.unconstrain(value)
    unconstrained_sd = sd / np.maximum(own.constrain_with_slope(centre)[1], 1e-300)
    margin = ndtri(0.975) * unconstrained_sd
    edge = np.minimum(value - own.lower, own.upper - value)
    undetermined = (
        (unconstrained_sd < 1e-9)
        | (sd == 0)
        | ((unconstrained_sd > _MAX_UNCONSTRAINED_SD) & np.isfinite(own.lower))
    )
    at_edge = edge < _NEAR * np.maximum(abs(value), 1)
    status = np.where(
        undetermined | (edge < 1e-8), np.where(at_edge, ON_BOUND, UNIDENTIFIED), ESTIMATED
    )
    status = np.where([g.informed for g in groups for _ in g.members], status, NO_DATA)
    numbers = (sd, own.constrain(centre - margin), own.constrain(centre + margin))
    sd, lower, upper = (np.where(status == ESTIMATED, array, np.nan) for array in numbers)
    for bound in (own.lower, own.upper):
        value = np.where((status == ON_BOUND) & (abs(value - bound) < 1e-6), bound, value)
    return Estimates(
        names=own.names, value=value, sd=sd, lower=lower, upper=upper, status=status.tolist()
    )


def first_call(inference: TreeInferenceProblem, model: TreeModels) -> object:
    """A call of the program that `wald_estimates` runs, for `compile_ahead`."""
    groups = groups_of(inference, model)
    objective = _objective(TreeCoordinates.of(inference, model, groups), groups)
    return objective(np.zeros((1, len(objective.space))))


def _objective(parameterisation: TreeCoordinates, groups: Sequence[ParameterGroup]) -> Objective:
    """With unused coordinates as padding, one program serves any choice of count distributions."""
    model = parameterisation.layout.template
    size = sum(g.dof for g in groups if g.is_table) + 2 * model.states * len(model.emissions)
    return Objective(parameterisation.likelihood, parameterisation.space(1e-12, size), width=1)
