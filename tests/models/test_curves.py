"""The built-in curves: their formulas, their starting values and their clock."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plantjax as pj
from plantjax.models import LeafAppearance, Logistic
from plantjax.models.leaf_appearance import leaf_count, time_of_count

LAW = {"emergence": 150.0, "first_phase": 900.0, "phyllochron_1": 36.0, "phyllochron_2": 70.0}
WEATHER = pd.DataFrame(
    {"date": pd.date_range("2020-02-27", periods=6), "tmean": [9, 2, 14, 5, 6, 7]}
)


def test_the_broken_line_its_inverse_and_its_gradient():
    times = np.array([0, 150, 510, 1050, 1750])
    assert leaf_count(times, **LAW) == pytest.approx([0, 0, 10, 25, 35])
    assert time_of_count(np.array([0, 10, 25, 35]), **LAW) == pytest.approx(times[1:])
    slopes = jax.grad(lambda law: leaf_count(1750.0, **law))(LAW)
    assert list(slopes.values()) == pytest.approx([-1 / 70, 1 / 36 - 1 / 70, -25 / 36, -1 / 7])


@given(st.floats(1e-3, 1e3), st.floats(-2000, 2000))
def test_starting_values_follow_any_clock(unit, origin):
    times = np.linspace(200, 2200, 41)
    counts = np.asarray(leaf_count(times, **LAW))
    guess = LeafAppearance().guess((times + origin) * unit, {"leaves": counts})
    assert guess["emergence"] / unit - origin == pytest.approx(150, abs=20)
    assert list(guess.values())[1:] == pytest.approx(np.array([900, 36, 70]) * unit, rel=0.1)
    sizes = 30 * jax.nn.sigmoid((times - 1000) / 250)
    guess = Logistic().guess((times + origin) * unit, {"size": np.asarray(sizes)})
    assert guess["midpoint"] / unit - origin == pytest.approx(1000, abs=100)
    assert [guess["asymptote"], guess["scale"] / unit] == pytest.approx([30, 250], rel=0.4)


@pytest.mark.parametrize("counts", [[0, 0, 0], [5, 5, 5], [9, 4, 1], [0, 0, 3]])
def test_flat_or_falling_counts_still_give_valid_starts(counts):
    data = pd.DataFrame({"time": [1, 2, 3], "leaves": counts})
    parameters = {name: {} for name in LAW}
    problem = pj.Problem(
        "leaf_appearance", data, parameters=parameters, errors={"leaves": "normal"}
    )
    assert np.isfinite(problem.inference.space.origin).all()


def counted(dates, **options):
    data = pd.DataFrame({"unit": list("ab")[: len(dates)], "date": dates, "leaves": 1})
    return pj.Problem("leaf_appearance", data, **{"start": "2020-02-27"} | options)


def test_dates_become_thermal_time_from_each_units_start():
    units = pd.DataFrame({"unit": ["a", "b"], "start": ["2020-02-27", "2020-02-29"]})
    dates, settings = ["2020-03-01", "2020-03-02"], {"base_temperature": 4}
    problem = counted(dates, weather=WEATHER, units=units, settings=settings)
    assert problem.observations.time.tolist() == [5 + 0 + 10, 10 + 1]
    assert counted(dates).observations.time.tolist() == [3, 4]
    assert "days since the start" in counted(dates).notes[0]


@pytest.mark.parametrize(
    ("date", "message"), [("2020-02-26", "before its unit's start"), ("2020-03-09", "weather ends")]
)
def test_dates_outside_the_weather_are_refused(date, message):
    with pytest.raises(pj.InputError, match=f"row 0.*{message}"):
        counted([date], weather=WEATHER)


def test_a_curve_is_simulated_with_no_observations():
    run = pj.simulate(
        pj.Problem("leaf_appearance", end=1750, errors={"leaves": {"sd": 0.1, "cv": 0}})
    )
    assert run.predictions[["time", "mean"]].iloc[-1].tolist() == pytest.approx([1750, 35])
    assert len(run.observations) == 12
    assert run.observations.leaves.iloc[-1] == pytest.approx(35, abs=0.5)
    with pytest.raises(pj.InputError, match="at what time the curve ends"):
        pj.Problem("leaf_appearance")
