"""Filters and smoothers for one unit, and their drivers over many units.

The names below are public. docs/library.md shows how to write a filter with them.
"""

from plantjax.filters.backward import Smoother, run_smoother
from plantjax.filters.bootstrap import Bootstrap
from plantjax.filters.custom import WeightedSample, as_method
from plantjax.filters.forward import Filter, FilterOutput, StepDiagnostics, run_filter
from plantjax.filters.model_error import in_state
from plantjax.filters.resampling import Weights, systematic

__all__ = [
    "Bootstrap",
    "Filter",
    "FilterOutput",
    "Smoother",
    "StepDiagnostics",
    "WeightedSample",
    "Weights",
    "as_method",
    "in_state",
    "run_filter",
    "run_smoother",
    "systematic",
]
