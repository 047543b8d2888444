"""Polynomials in place of special functions, which XLA makes slow by providing for every case."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.polynomial import Chebyshev, Polynomial


def fitted(function: Callable[[Any], Any], degree: int, low: float, high: float) -> list[Any]:
    """The coefficients of a polynomial that is within float32's rounding of a function."""
    series = Chebyshev.interpolate(function, degree, (low, high))
    return series.convert(kind=Polynomial).coef.tolist()


def evaluated(coefficients: Sequence[Any], x: Any) -> Any:
    """By Horner's rule. The constant comes first."""
    if len(coefficients) == 1:
        return coefficients[0]
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]
