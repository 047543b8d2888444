"""The status of each unit, with the warning that explains it."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from plantjax.filters.forward import StepDiagnostics
from plantjax.ssm.dataset import Dataset
from plantjax.ssm.outcome import Columns, Finding

COLLAPSED_ESS = 5
LOW_ESS = 50
OVERDISPERSED = "overdispersed"
STATUSES = ("failed", "collapsed", "weak", OVERDISPERSED, "from priors")
"""All but `ok`, the worst first."""
UNUSABLE = STATUSES[:2]
_LISTED_UNITS = 5
_INVALID_DRAW = (
    "The filter stopped {where}: a discrete draw had an invalid argument. In the model, keep p "
    "from 0 to 1, a Poisson mean at 0 or more, and n a whole number of 0 or more."
)


class Status(NamedTuple):
    status: str
    text: str  # as a `Finding`'s
    time: float | None = None

    @property
    def warning(self) -> str:
        """The text for a row of a table, which names the unit already."""
        return self.text.replace(" {where}", "" if self.time is None else f" at time {self.time:g}")


Statuses = Mapping[int, Status]
"""By unit, for those that are not `ok`."""


def is_observed(dataset: Dataset, units: np.ndarray, diagnostics: StepDiagnostics) -> np.ndarray:
    """Which of these units' diagnostics [units, observations] are not padding."""
    return np.arange(diagnostics.ess.shape[1]) < np.asarray(dataset.observation_count)[units, None]


def ess_statuses(
    dataset: Dataset, units: np.ndarray, diagnostics: StepDiagnostics, particles: int
) -> Statuses:
    """The status of each of these units whose effective sample size was low, the lowest first."""
    real = is_observed(dataset, units, diagnostics)
    ess = np.where(real, np.nan_to_num(diagnostics.ess), np.inf)
    least, worst, times = ess.min(1), ess.argmin(1), np.asarray(dataset.times)
    weak = np.flatnonzero(least < min(LOW_ESS, particles / 10))
    advice = "Check that value; if it is right, fit the parameters first, or allow more noise"
    found = {}
    for row in weak[np.argsort(least[weak], kind="stable")]:
        output = dataset.errors[diagnostics.worst_output[row, worst[row]]].output
        status = "collapsed" if least[row] < min(COLLAPSED_ESS, particles / 10) else "weak"
        if diagnostics.invalid_draw is not None and diagnostics.invalid_draw[row, worst[row]]:
            text = _INVALID_DRAW
        elif least[row] == 0:
            nothing = "no particle can" if particles > 1 else "the model cannot"
            text = f"The filter collapsed {{where}}: {nothing} explain {output}. {advice}."
        else:
            text = (
                f"The filter {'was weak' if status == 'weak' else status} {{where}}: {output} left "
                f"an effective sample size of {least[row]:.0f} from {particles:,} particles. "
                f"{advice} or particles."
            )
        found[int(units[row])] = Status(status, text, times[units[row], worst[row]])
    return found


def unusable(statuses: Statuses) -> set[int]:
    return {unit for unit, own in statuses.items() if own.status in UNUSABLE}


def worst_of(*sources: Statuses) -> Statuses:
    """Each unit's worst status, or of two alike the first. The worst units come first."""
    pairs = [pair for statuses in sources for pair in statuses.items()]
    found: dict[int, Status] = {}
    for unit, status in sorted(pairs, key=lambda pair: STATUSES.index(pair[1].status)):
        found.setdefault(unit, status)
    return found


def findings_of(statuses: Statuses) -> list[Finding]:
    """A warning for each of the first few units, and one for the rest."""
    listed = list(statuses.items())
    findings = [Finding(text, unit, time) for unit, (_, text, time) in listed[:_LISTED_UNITS]]
    if rest := Counter(own.status for _, own in listed[_LISTED_UNITS:]):
        counts = ", ".join(f"{count:,} {status}" for status, count in rest.items())
        findings.append(Finding(f"More units have a warning ({counts}); see the status table."))
    return findings


def status_table(units: np.ndarray, statuses: Statuses, **columns: np.ndarray) -> Columns:
    rows = [statuses.get(unit, Status("ok", "")) for unit in units.tolist()]
    warnings = [row.warning for row in rows]
    return {"unit": units, "status": [row.status for row in rows], **columns, "warning": warnings}
