"""A data set's exact maximum and its profiles at the truth, cached on disk."""

import hashlib
import inspect
import json
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from scipy.stats import chi2

from benchmarks.exact_models import data_set, grid_filter, searches
from benchmarks.exact_models.data_set import DataSet

CACHE_VARIABLE = "PLANTJAX_TRUST_CACHE"
DROP = float(chi2.ppf(0.95, 1) / 2)


class Answer(NamedTuple):
    maximum: float
    values: dict[str, float]  # at the maximum
    profiles: dict[str, float]  # the maximum with each parameter held at its true value

    def covers(self, name: str, reached: float = float("-inf")) -> bool:
        """Whether the truth is in the 95% profile set. A fit may have `reached` a higher value."""
        return max(self.maximum, reached) - self.profiles[name] <= DROP


def answer(data: DataSet) -> Answer:
    """Computed once for each seed and each version of the model's source."""
    folder = Path(os.getenv(CACHE_VARIABLE) or Path(__file__).parents[1] / "results" / "oracles")
    path = folder / f"{type(data).__name__}-{_digest(type(data))}-{data.seed}.json"
    if path.exists():
        return Answer(**json.loads(path.read_text(encoding="utf-8")))
    found = solve(data)
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.part")
    partial.write_text(json.dumps(found._asdict()), encoding="utf-8")
    partial.replace(path)
    return found


def solve(data: DataSet) -> Answer:
    held = {name: data.maximum(name) for name in data.truth}
    best = max(data.maximum(), *held.values(), key=lambda peak: peak.log_likelihood)
    return Answer(*best, {name: peak.log_likelihood for name, peak in held.items()})


@cache
def _digest(kind: type[DataSet]) -> str:
    modules = inspect.getmodule(kind), data_set, grid_filter, searches
    return hashlib.sha256("".join(map(inspect.getsource, modules)).encode()).hexdigest()[:16]
