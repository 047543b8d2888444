"""A proposal for a skewed posterior: a mixture on the normal scores of each coordinate.

A parameter that may lie near a bound, as the sd of a small error may, has a long tail on one side
in the unconstrained space. A few Student components cover that tail poorly. So, as in a copula:

1. Take each coordinate's quantiles from draws, at the probabilities of evenly spaced normal scores.
2. Map the scores to the coordinate by straight lines through those quantiles, and on beyond them.
3. Fit the mixture to the scores of the draws, whose margins are then nearly standard normal.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtr

from plantjax.bayes.mixture import Mixture

_SCORES, _SPACING = np.linspace(-2.25, 2.25, 7, retstep=True)
_LEAST_SLOPE = 0.3  # in sds. One heavy draw could otherwise fill a whole tail.
_PLAIN_SHARE = 0.2


class Marginals(NamedTuple):
    """An increasing map for each coordinate, from its normal score to its value."""

    knots: np.ndarray  # [coordinates, scores]

    @classmethod
    def of(cls, points: np.ndarray) -> Self:
        """From equally likely points."""
        quantiles = np.quantile(points, ndtr(_SCORES), axis=0).T
        least = _LEAST_SLOPE * _SPACING * points.std(0)[:, None]
        rises = np.maximum(np.diff(quantiles, prepend=quantiles[:, :1]), least).cumsum(1)
        middle = [len(_SCORES) // 2]
        return cls(quantiles[:, middle] + rises - rises[:, middle])

    def points(self, scores: np.ndarray) -> np.ndarray:
        line = np.searchsorted(_SCORES[1:-1], scores)
        start, slope = self._lines(line)
        return start + slope * (scores - _SCORES[line])

    def scores(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Also the log of the Jacobian at each point."""
        line = (points[..., None] > self.knots[:, 1:-1]).sum(-1)
        start, slope = self._lines(line)
        return _SCORES[line] + (points - start) / slope, -np.log(slope).sum(1)

    def _lines(self, line: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        coordinates = np.arange(len(self.knots))
        return self.knots[coordinates, line], np.diff(self.knots)[coordinates, line] / _SPACING


class SkewedMixture(NamedTuple):
    """Some draws come from a `plain` mixture, so that no weight is much larger than under it."""

    of_scores: Mixture
    marginals: Marginals
    plain: Mixture

    def sample(self, random: np.random.Generator, count: int) -> np.ndarray:
        """Independent draws, in no order."""
        plain = self.plain.sample(random, random.binomial(count, _PLAIN_SHARE))
        skewed = self.marginals.points(self.of_scores.sample(random, count - len(plain)))
        return random.permutation(np.concatenate([plain, skewed]))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        scores, log_jacobian = self.marginals.scores(points)
        skewed = self.of_scores.log_density(scores) + log_jacobian
        plain = self.plain.log_density(points)
        return np.logaddexp(np.log(_PLAIN_SHARE) + plain, np.log1p(-_PLAIN_SHARE) + skewed)
