"""L-BFGS against dense BFGS updates, and on quadratics."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plantjax.estimation.lbfgs import maximise, two_loop_recursion


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_the_two_loop_recursion_is_the_bfgs_update_of_a_matrix(seed, pairs):
    random = np.random.default_rng(seed)
    steps, gradient = random.normal(size=(pairs, 4)), 3 * random.normal(size=4)
    falls = steps * random.uniform(0.1, 10, steps.shape)
    products = (steps * falls).sum(1)
    matrix = np.eye(4) * products[-1] / (falls[-1] @ falls[-1])
    for step, fall, product in zip(steps, falls, products, strict=True):
        left = np.eye(4) - np.outer(step, fall) / product
        matrix = left @ matrix @ left.T + np.outer(step, step) / product

    memory = np.zeros((pairs + 1, 2, 4, 2))  # the second run has no pair
    scaled = np.stack([steps, falls], axis=1) / np.sqrt(products)[:, None, None]
    memory[:pairs, ..., 0] = scaled[::-1]
    found = two_loop_recursion(memory, np.column_stack([gradient, gradient]))
    np.testing.assert_allclose(found[:, 0], matrix @ gradient, atol=1e-10)
    np.testing.assert_allclose(found[:, 1], gradient / max(np.linalg.norm(gradient), 1))


@given(st.integers(0, 10**6))
def test_lbfgs_finds_the_top_of_any_quadratic(seed):
    random = np.random.default_rng(seed)
    root, top = random.normal(size=(5, 5)) * np.geomspace(0.3, 30, 5), random.normal(size=5)
    matrix = root @ root.T + np.eye(5) / 10

    def objective(points, lanes):
        gradients = (top - points) @ matrix
        return -(gradients * (top - points)).sum(1) / 2, gradients

    frozen = np.arange(5) == np.array([[-1], [2]])
    optima = maximise(objective, np.zeros((2, 5)), basis=np.ones(5), frozen=frozen, tolerance=1e-12)
    np.testing.assert_allclose(optima.points[0], top, atol=1e-3)
    assert optima.points[1, 2] == 0
    assert optima.values[1] == pytest.approx(-(top[2] ** 2) / np.linalg.inv(matrix)[2, 2] / 2)
