"""Zones and ruptures, and succession compared with branching."""

from typing import Any

import numpy as np
from scipy.special import chdtrc

from plantjax.trees.coordinates import LEAST_VERTICES
from plantjax.trees.decoding import Decoded
from plantjax.trees.forest import LATERAL, ROOT, SUCCESSOR, Forest

EDGES = {"successor": SUCCESSOR, "lateral": LATERAL}


def ruptures(forest: Forest, states: np.ndarray) -> np.ndarray:
    """Which vertices are in another state than their parent."""
    return (forest.parent >= 0) & (states != states[forest.parent])


def zones(forest: Forest, states: np.ndarray) -> np.ndarray:
    """Each vertex's zone, from 0: a largest connected set of vertices in one state."""
    return forest.groups(~ruptures(forest, states))


def rupture_rates(forest: Forest, decoded: Decoded) -> dict[str, dict[str, float]]:
    """For each kind of edge, how many there are and the share on which the state changes.

    `rate` averages over all the trees of states; `ruptures` counts in the most probable one.
    """
    broken, rates = ruptures(forest, decoded.states), {}
    for kind, edge in EDGES.items():
        edges = int((forest.edge == edge).sum())
        rates[kind] = {
            "edges": edges,
            "ruptures": int(broken[forest.edge == edge].sum()),
            "rate": float(1 - np.trace(decoded.transitions[edge]) / edges) if edges else np.nan,
        }
    return rates


def likelihood_ratio(
    by_edge: float, shared: float, decoded: Decoded, allowed: np.ndarray
) -> dict[str, Any]:
    """Wilks's test of one matrix against two. Only a row with data on both edges can differ."""
    compared = (decoded.transitions[:ROOT].sum(2) > LEAST_VERTICES).all(0)
    dof = int((allowed[SUCCESSOR].sum(1) - 1)[compared].sum())
    statistic = max(2 * (by_edge - shared), 0.0)
    return {
        "log_likelihood_by_edge": by_edge,
        "log_likelihood_shared": shared,
        "statistic": statistic,
        "degrees_of_freedom": dof,
        "p_value": float(chdtrc(dof, statistic)) if dof else np.nan,
    }
