"""WOFOST's parts, each against a plain calculation."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plantjax as pj
from plantjax.core.history import new_tables, recorded, table_key
from plantjax.models.wofost import leaf_classes
from plantjax.models.wofost.astronomy import GAUSS_WEIGHTS, Sun
from plantjax.models.wofost.leaf_classes import HISTORY, Foliage
from plantjax.models.wofost.process import Stages

DAYS = 40


@jax.jit
def _light(day, latitude, radiation):
    sun = Sun.of({"day_of_year": day, "latitude": latitude})
    return sun.day_length(), sun.photoperiod(), sun.afternoon(radiation)


@given(st.integers(1, 366), st.floats(-90, 90))
def test_the_light_adds_up_to_half_the_radiation_anywhere_on_earth(day, latitude):
    hours, photoperiod, moments = jax.device_get(_light(float(day), latitude, 10.0))
    declination = -np.arcsin(np.sin(np.radians(23.45)) * np.cos(2 * np.pi * (day + 10) / 365))
    angles, north = np.linspace(0, np.pi, 20_001), np.radians(latitude)
    heights = np.sin(north) * np.sin(declination)
    heights = heights + np.cos(north) * np.cos(declination) * np.cos(angles)
    assert hours == pytest.approx(24 * np.mean(heights > 0), abs=0.01)
    assert photoperiod == pytest.approx(24 * np.mean(heights > -np.sin(np.radians(4))), abs=0.01)
    assert np.isfinite(moments).all()
    assert np.min(moments) >= 0
    mean = np.dot(GAUSS_WEIGHTS, [light.diffuse + light.direct for light in moments])
    assert 3600 * hours * mean == pytest.approx(5e6 if hours > 1e-6 else 0, rel=0.01)


STEP = pj.Table([0, 0.5, 1.5, 1.5001, 2], [1, 0.2, 0.2, 0.9, 0])
_mean = jax.jit(partial(pj.models.Wofost().daily, STEP))


@given(st.floats(-0.5, 2.5), st.floats(1e-4, 1))
def test_the_continuous_mode_takes_a_tables_mean_over_the_stages(first, width):
    stages = first + width * (np.arange(100_000) + 0.5) / 100_000
    expected = np.interp(stages, STEP.x, STEP.y).mean()
    assert _mean(Stages(first, first + width)) == pytest.approx(expected, abs=1e-5)


@jax.jit
def _queue(span, days):
    def advance(carry, day):
        (state, living), (time, mass, area, ageing, stress) = carry, day
        past = recorded(state, HISTORY, time)
        aged = leaf_classes.aged(past, span, exact=True)
        left, totals = leaf_classes.advanced(past, living, aged, stress, 1.0, Foliage(mass, area))
        tables = {table_key(name): own.table for name, own in past.items()}
        living = Foliage(left.mass + mass, left.area + area)
        return (totals | leaf_classes.older(past, ageing) | tables, living), living

    first = Foliage(10.0, 0.03)
    state = leaf_classes.initial(first)
    return jax.lax.scan(advance, (state | new_tables(state, HISTORY, DAYS), first), days)[1]


def _classes_one_by_one(span, days):
    classes, living = [(10.0, 0.003, 0.0)], []
    for _, growth, area, ageing, stress in zip(*days, strict=True):
        too_old = sum(mass for mass, _, age in classes if age > span)
        dying = max(too_old, stress * sum(mass for mass, _, _ in classes))
        left = []
        for mass, sla, age in classes:
            left.append((mass - min(mass, dying), sla, age + ageing))
            dying -= min(mass, dying)
        classes = [*left, (growth, area / growth if growth else 0, 0.0)]
        living.append(np.sum([(mass, mass * sla) for mass, sla, _ in classes], axis=0))
    return np.transpose(living)


@given(st.integers(0, 10_000), st.integers(1, 8))
def test_the_queue_gives_the_numbers_of_separate_classes_even_where_an_age_is_the_span(seed, span):
    random = np.random.default_rng(seed)
    growth = random.uniform(0, 50, DAYS) * (random.random(DAYS) < 0.7)
    area = growth * random.uniform(0.001, 0.004, DAYS)
    ageing = random.integers(-3, 10, DAYS).clip(0) / 10
    stress = random.uniform(0, 0.3, DAYS) * (random.random(DAYS) < 0.3)
    days = np.arange(DAYS), growth, area, ageing, stress
    np.testing.assert_allclose(
        _queue(float(span), days), _classes_one_by_one(span, days), atol=1e-9
    )
