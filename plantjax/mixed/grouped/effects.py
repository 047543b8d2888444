"""The effects of a fit as its tables hold them: drawing them, and contrasts between levels.

Given the fixed parameters, the effects are normal with a sparse precision. Their mean is linear in
those parameters, whose own uncertainty so adds a term of low rank (Kass and Steffey 1989). The
tables therefore grow with the number of units, and never with the square of the levels.

The data may limit an effect on one side only. Intervals therefore come from the gamma distribution
with the same mean, variance and third cumulant (Pearson's type III). The third cumulant of a
contrast is taken as the difference of its two effects' own. Draws are normal.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu
from scipy.special import gammainc, gammaincinv, ndtr, ndtri

from plantjax.core.exceptions import InputError, unknown
from plantjax.ssm.batched_model import TAIL
from plantjax.ssm.outcome import Columns

_LEAST_SKEWNESS, _MOST_SKEWNESS = 0.01, 2.0  # the latter is that of an exponential distribution

Values = Mapping[str, Any]
"""The fixed parameters by name: a number, or one for each draw."""

Reference = str | int | None
"""The name of a level. A whole number stands for its digits."""


@dataclasses.dataclass(frozen=True, eq=False)
class FittedEffects:
    """An effect is on its parameter's trait, so that of a log-normal parameter is a log."""

    parameter: np.ndarray  # for each effect, as are the next seven
    grouping: np.ndarray
    level: np.ndarray
    lognormal: np.ndarray
    units: np.ndarray  # how many were measured
    estimate: np.ndarray
    conditional_sd: np.ndarray  # given the fixed parameters, as is the skewness
    skewness: np.ndarray
    precision: sparse.csc_array
    fixed: Sequence[str]  # the fixed parameters, which the rest describe
    logged: np.ndarray  # whether the slopes and the covariance are in a parameter's log
    values: np.ndarray
    covariance: np.ndarray
    slopes: np.ndarray  # [effects, fixed]

    @classmethod
    def of_tables(cls, table: Callable[[str], Any]) -> Self:
        """From a function that gives a result's table of some name."""
        effects, origin, cells = table("effects"), table("effect_origin"), table("effect_precision")
        fixed, count = list(origin["parameter"]), len(effects["estimate"])
        places = np.asarray(cells["row"]), np.asarray(cells["column"])
        lower = sparse.csc_array((np.asarray(cells["value"]), places), (count, count))
        slopes = table("effect_slopes")
        return cls(
            parameter=np.asarray(effects["parameter"], object),
            grouping=np.asarray(effects["grouping"], object),
            level=np.asarray(effects["level"], object),
            lognormal=np.asarray(effects["law"], object) == "lognormal",
            units=np.asarray(effects["units"], int),
            estimate=np.asarray(effects["estimate"], float),
            conditional_sd=np.asarray(effects["conditional_sd"], float),
            skewness=np.asarray(effects["conditional_skewness"], float),
            precision=sparse.csc_array(lower + sparse.tril(lower, -1).T),
            fixed=fixed,
            logged=np.asarray(origin["logged"], bool),
            values=np.asarray(origin["estimate"], float),
            covariance=np.column_stack([origin[_column(name)] for name in fixed]),
            slopes=np.column_stack([slopes[_column(name)] for name in fixed]),
        )

    def joint_tables(self) -> dict[str, Callable[[], Columns]]:
        """What `of_tables` needs besides the table `effects`."""
        lower, columns = sparse.tril(self.precision).tocoo(), list(map(_column, self.fixed))
        cells = {"row": lower.row, "column": lower.col, "value": lower.data}
        origin = {"parameter": list(self.fixed), "estimate": self.values, "logged": self.logged}
        origin |= dict(zip(columns, self.covariance, strict=True))
        return {
            "effect_origin": origin.copy,
            "effect_slopes": dict(zip(columns, self.slopes.T, strict=True)).copy,
            "effect_precision": cells.copy,
        }

    @property
    def sd(self) -> np.ndarray:
        """With the uncertainty of the fixed parameters."""
        return np.sqrt(self.conditional_sd**2 + self._fixed_part(self.slopes))

    @property
    def intervals(self) -> np.ndarray:
        """The lower ends and the upper ones."""
        return skewed_interval(self.estimate, self.sd, self._third_cumulants)[0]

    def draw(self, values: Values, count: int, random: np.random.Generator) -> np.ndarray:
        """All effects [draws, effects], given these draws of the fixed parameters."""
        moves = np.zeros((count, len(self.fixed)))
        for place, name in enumerate(self.fixed):
            if name in values and self.slopes[:, place].any():
                drawn, estimate = np.asarray(values[name], float), self.values[place]
                moves[:, place] = (
                    np.log(drawn / estimate) if self.logged[place] else drawn - estimate
                )
        factor = self._factor
        normals = random.standard_normal((count, len(self.estimate))).T
        # With this for its right side, a solution's covariance is the inverse of the precision.
        right = (factor.L @ (np.sqrt(factor.U.diagonal())[:, None] * normals))[factor.perm_r]
        return self.estimate + moves @ self.slopes.T + factor.solve(right).T

    def compared(self, parameter: str, grouping: str, reference: Reference) -> tuple[Any, int]:
        """The rows of a grouping's other levels, and that of the reference. By default that is the
        first level with measurements.
        """
        if parameter not in self.parameter:
            raise InputError(unknown("random parameter", parameter, dict.fromkeys(self.parameter)))
        own = self.parameter == parameter
        if grouping not in self.grouping[own]:
            known = dict.fromkeys(self.grouping[own])
            raise InputError(unknown(f"grouping of {parameter}", grouping, known))
        rows = np.flatnonzero(own & (self.grouping == grouping))
        if reference is None:
            base = rows[(self.units[rows] > 0).argmax()]
        elif (is_named := self.level[rows] == str(reference)).any():
            base = rows[is_named.argmax()]
        else:
            raise InputError(unknown(f"level of {grouping}", str(reference), self.level[rows]))
        return rows[rows != base], int(base)

    def contrasts(self, parameter: str, grouping: str, reference: Reference = None) -> Columns:
        """Each level against the reference: a ratio if log-normal, and else a difference."""
        rows, base = self.compared(parameter, grouping, reference)
        with_base = self._factor.solve(1.0 * (np.arange(len(self.estimate)) == base))
        variance = (
            self.conditional_sd[rows] ** 2 + self.conditional_sd[base] ** 2 - 2 * with_base[rows]
        )
        variance += self._fixed_part(self.slopes[rows] - self.slopes[base])
        difference, sd = self.estimate[rows] - self.estimate[base], np.sqrt(variance.clip(1e-300))
        third = self._third_cumulants[rows] - self._third_cumulants[base]
        ends, chance = skewed_interval(difference, sd, third)
        return self.contrast_table(rows, base, np.vstack([difference, ends]), chance)

    def contrast_table(
        self, rows: np.ndarray, base: int, ends: np.ndarray, chance: np.ndarray
    ) -> Columns:
        """From the estimates and the two ends of some effects' differences from one."""
        estimate, lower, upper = np.exp(ends) if self.lognormal[base] else ends
        return {
            "parameter": self.parameter[rows],
            "grouping": self.grouping[rows],
            "level": self.level[rows],
            "reference": np.full(len(rows), self.level[base], object),
            "kind": np.full(len(rows), "ratio" if self.lognormal[base] else "difference", object),
            "estimate": estimate,
            "lower": lower,
            "upper": upper,
            "chance_higher": chance,
        }

    @property
    def _third_cumulants(self) -> np.ndarray:
        return self.skewness * self.conditional_sd**3

    def _fixed_part(self, slopes: np.ndarray) -> np.ndarray:
        return (slopes @ self.covariance * slopes).sum(1).clip(0)

    @cached_property
    def _factor(self) -> SuperLU:
        """With no pivoting, L U is a Cholesky factorisation in an order that keeps it sparse."""
        options = {"SymmetricMode": True}
        return splu(self.precision, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)


def skewed_interval(
    mean: np.ndarray, sd: np.ndarray, third_cumulant: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The two ends of each interval, and the chance of a value above 0."""
    sd = sd.clip(1e-100)
    skewness = (third_cumulant / sd**3).clip(-_MOST_SKEWNESS, _MOST_SKEWNESS)
    is_normal, is_right = abs(skewness) < _LEAST_SKEWNESS, skewness > 0
    shape = 4 / np.where(is_normal, 1, skewness) ** 2
    scale = sd * np.where(is_normal, 1, skewness) / 2
    tails = np.array([[TAIL], [1 - TAIL]])
    distances = scale * (gammaincinv(shape, np.where(is_right, tails, 1 - tails)) - shape)
    before_zero = gammainc(shape, (shape - mean / scale).clip(0))
    chance = np.where(is_right, 1 - before_zero, before_zero)
    ends = mean + np.where(is_normal, ndtri(tails) * sd, distances)
    return ends, np.where(is_normal, ndtr(mean / sd), chance)


def _column(name: str) -> str:
    """A parameter may itself be called `estimate`."""
    return f"with {name}"


def level_key(grouping: str, level: str) -> frozenset[tuple[str, str]]:
    """What names a level, in whichever order a config writes the columns of its grouping."""
    columns, parts = grouping.casefold().split(":"), level.split(":")
    if len(columns) != len(parts):
        return frozenset([(grouping.casefold(), level)])
    return frozenset(zip(columns, parts, strict=True))
