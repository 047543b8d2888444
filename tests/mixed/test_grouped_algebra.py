"""The parts of a fit with groupings, against dense algebra and quadrature."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.linalg import block_diag

from plantjax.core.exceptions import InputError
from plantjax.core.population import Grouping, Population
from plantjax.mixed.grouped import quadratics
from plantjax.mixed.grouped.effects import FittedEffects
from plantjax.mixed.grouped.elimination import Elimination, integrate, shifted
from plantjax.ssm.quantiles import Z

SEEDS = st.integers(0, 10**6)
seeded = settings(derandomize=True, max_examples=25, deadline=None)


def grouping(labels, name="by"):
    levels, of_unit = np.unique(labels, return_inverse=True)
    return Grouping(Population((), grouping=name), levels.tolist(), of_unit)


def value_of(matrices, deviations):
    extended = np.insert(deviations, 0, 1, axis=-1)
    return (extended @ matrices * extended).sum(-1) / 2


def crossed(random):
    return [random.integers(9, size=60), np.arange(60), random.integers(3, size=60)]


def in_blocks(random):
    genotype, site, block = (random.integers(count, size=150) for count in (40, 4, 2))
    return [genotype, site, genotype * 4 + site, site * 2 + block]


def nested(random):
    plot = random.integers(24, size=60)
    return [plot // 8, plot, plot // 2]


@pytest.mark.parametrize(
    "design", [crossed, *(pytest.param(own, marks=pytest.mark.slow) for own in (in_blocks, nested))]
)
def test_the_sparse_integral_and_its_draws_are_the_dense_ones(design):
    random = np.random.default_rng(0)
    groupings = [grouping(labels) for labels in design(random)]
    elimination, units = Elimination.of(groupings, 2), len(groupings[0].of_unit)
    roots = np.tril(random.normal(size=(len(groupings), 2, 2)))
    roots[0, 1] = 0  # a grouping by which only one parameter varies
    factors = random.normal(size=(units, 3, 3))
    matrices = -factors @ factors.mT
    columns = [np.eye(len(own.levels))[own.of_unit] for own in groupings]
    loads = np.hstack([np.kron(own, root) for own, root in zip(columns, roots, strict=True)])
    precision = np.eye(loads.shape[1]) - loads.T @ block_diag(*matrices[:, 1:, 1:]) @ loads
    slope = loads.T @ matrices[:, 1:, 0].ravel()
    mean = np.linalg.solve(precision, slope)
    twice = matrices[:, 0, 0].sum() + slope @ mean - np.linalg.slogdet(precision)[1]

    run = jax.jit(lambda normals: integrate(elimination, list(roots), matrices, normals))
    normals = random.normal(size=(len(mean) // 2, 2))
    middle, drawn = run(0 * normals), run(normals)
    assert middle.log_value == pytest.approx(twice / 2)
    assert np.ravel(middle.scores) == pytest.approx(mean, abs=1e-9)
    move = np.ravel(drawn.scores) - mean
    assert move @ precision @ move == pytest.approx((normals**2).sum())
    assert np.ravel(drawn.deviations) == pytest.approx(loads @ (mean + move))


def test_too_many_crossed_levels_are_refused():
    units = np.arange(20_000)
    with pytest.raises(InputError, match="the crossed groupings row have 4,999 levels"):
        Elimination.of([grouping(units // 4, "column"), grouping(units % 4999, "row")], 1)


@seeded
@given(SEEDS, st.integers(1, 5), st.integers(1, 64))
def test_a_quadratic_is_recovered_from_its_values_about_any_anchor(seed, size, nodes):
    random, rule = np.random.default_rng(seed), quadratics.rule(size, nodes)
    matrices, roots = (
        random.normal(size=(3, 1 + size, 1 + size)),
        random.normal(size=(3, size, size)),
    )
    matrices, roots = matrices + matrices.mT, np.tril(roots, -1) + np.eye(size)
    anchors = random.normal(size=(3, size))
    match = quadratics.matched(rule, value_of(matrices, anchors[:, None] + rule.points @ roots.mT))
    found = quadratics.in_traits(match.quadratics, roots)
    assert shifted(found, -anchors) == pytest.approx(matrices, abs=1e-6)
    assert match.gain == pytest.approx(0, abs=1e-8)


@seeded
@given(SEEDS)
def test_the_weights_of_a_skewed_likelihood_keep_the_moments_of_the_nodes(seed):
    rule, (skew, kink) = quadratics.rule(1, 15), np.random.default_rng(seed).uniform(-0.5, 0.5, 2)
    points = rule.points[:, 0]
    values = -np.exp(skew * points) - abs(points - kink) / 2
    match = quadratics.matched(rule, values[None])
    weights = rule.weights * np.exp(values - value_of(match.quadratics[0], rule.points))
    assert [weights @ points**power for power in range(3)] == pytest.approx([1, 0, 1], abs=1e-4)


def fitted_effects(random, count=8):
    """With the covariance of the effects given the fixed parameters, and in all."""
    loads = random.normal(size=(count, count)) * (random.random((count, count)) < 0.3)
    precision, slopes = loads @ loads.T + np.eye(count), random.normal(size=(count, 2))
    given, covariance = np.linalg.inv(precision), np.array([[0.04, 0.01], [0.01, 0.09]])
    fitted = FittedEffects(
        parameter=np.full(count, "rue", object),
        grouping=np.full(count, "site", object),
        level=np.array([f"s{at}" for at in range(count)], object),
        lognormal=np.zeros(count, bool),
        units=np.ones(count, int),
        estimate=random.normal(size=count),
        conditional_sd=np.sqrt(np.diag(given)),
        skewness=np.zeros(count),
        precision=sparse.csc_array(precision),
        fixed=["rue", "estimate"],
        logged=np.array([True, False]),
        values=np.array([3.0, -1.0]),
        covariance=covariance,
        slopes=slopes,
    )
    return fitted, given, given + slopes @ covariance @ slopes.T


@seeded
@given(SEEDS, st.integers(0, 7))
def test_a_contrast_uses_the_covariance_of_its_two_levels(seed, base):
    fitted, _, total = fitted_effects(np.random.default_rng(seed))
    table = fitted.contrasts("rue", "site", f"s{base}")
    variances = np.delete(np.diag(total) + total[base, base] - 2 * total[base], base)
    assert table["upper"] - table["estimate"] == pytest.approx(Z * np.sqrt(variances))
    assert fitted.sd == pytest.approx(np.sqrt(np.diag(total)))


def test_drawn_effects_follow_the_fixed_parameters():
    random, count = np.random.default_rng(1), 40_000
    fitted, given, _ = fitted_effects(random)
    drawn = fitted.draw({"rue": 3 * np.e, "estimate": 1.0}, count, random)
    assert drawn.mean(0) == pytest.approx(fitted.estimate + fitted.slopes @ [1, 2], abs=0.02)
    assert np.cov(drawn.T) == pytest.approx(given, abs=0.025)
