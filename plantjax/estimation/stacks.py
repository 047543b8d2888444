"""What a method gives back for a stack of fits, of which a lone fit is the stack of one."""

from typing import NamedTuple, Self

import numpy as np

from plantjax.core.outcome import Estimates, Finding, Outcome
from plantjax.core.space import Space
from plantjax.estimation import intervals
from plantjax.estimation.lbfgs import replaced

FAILED = "failed"
NOWHERE = "The likelihood is zero or undefined at every start. Check the starts and the data."
STILL_CLIMBING = "The search was still climbing when it stopped. Run again from this fit (--from)."


class Fits(NamedTuple):
    """Every array has a row for each fit."""

    value: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    status: np.ndarray
    covariance: np.ndarray  # in the unconstrained space
    log_likelihood: np.ndarray
    converged: np.ndarray
    warning: np.ndarray  # besides what the statuses say

    @classmethod
    def failed(cls, count: int, size: int, warning: str = NOWHERE) -> Self:
        return cls._make(
            [
                *np.full((4, count, size), np.nan),
                np.full((count, size), FAILED),
                np.full((count, size, size), np.nan),
                *(np.full(count, entry) for entry in (-np.inf, False, warning)),
            ]
        )

    @classmethod
    def of(
        cls,
        assessed: intervals.Assessment,
        log_likelihood: np.ndarray,
        unfinished: np.ndarray,
        unbounded: np.ndarray,
    ) -> Self:
        verdict = ~(unfinished | unbounded), np.where(unfinished, STILL_CLIMBING, "")
        return cls._make([*assessed.estimates[1:], assessed.covariance, log_likelihood, *verdict])

    def among(self, alive: np.ndarray) -> Self:
        """These fits where a mask is true, and failures elsewhere."""
        return replaced(self.failed(len(alive), self.value.shape[1]), alive, self)

    def alone(self, space: Space) -> Outcome:
        """The outcome of a stack of one."""
        *numbers, status, covariance, log_likelihood, converged, warning = (a[0] for a in self)
        estimates = Estimates._make([space.names, *numbers, status.tolist()])
        findings = [Finding(str(warning))] * bool(warning) + intervals.findings(estimates)
        return Outcome(float(log_likelihood), 0.0, bool(converged), estimates, covariance, findings)
