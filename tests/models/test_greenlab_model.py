"""GreenLab against a plain loop written from its definition, and against published values."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import plantjax as pj
from plantjax.results.report.page import render

ORGANS = [
    *(("blade", rank, birth, 4) for rank, birth in [(1, 1), (2, 2.5), (3, 4), (4, 12)]),
    ("cob", 3, 3, 5),
]
VALUES = {
    "efficiency": 0.9,
    "ground_area": 2.0,
    "extinction": 0.7,
    "blade_mass_per_area": 0.3,
    "blade_lifespan": 9,
    "seed_mass": 0.5,
    **{"blade_sink": 1, "blade_a": 2.5, "blade_b": 3, "cob_sink": 4, "cob_a": 1, "cob_b": 1},
}
STEPS = 15
WEATHER = pd.DataFrame(
    {"time": range(STEPS), "tmean": [1.5, -2, 0.5, 2, 1] * 3, "radiation": [4.0, 2, 6] * 5}
)


def plant(observations=None, weather=None, values=VALUES, errors=None, **settings):
    settings = settings if "organogenesis" in settings else {"organs": ORGANS} | settings
    given = {"settings": settings, "parameters": values, "errors": errors, "end": STEPS}
    return pj.Problem("greenlab", observations, weather, **given)


def by_hand(organs, ticks, energies, values=VALUES):
    mass, pool, clock = np.zeros(len(organs)), values["seed_mass"], 0
    for tick, energy in zip(ticks, energies, strict=True):
        sinks, area = np.zeros(len(organs)), 0
        ages = [clock + tick / 2 - birth for _, _, birth, _ in organs]
        for place, (name, _, _, duration) in enumerate(organs):
            peak, a, b = (values[f"{name}_{part}"] for part in ("sink", "a", "b"))
            x, mode = ages[place] / duration, (a - 1) / (a + b - 2) if a + b > 2 else 0.5
            if 0 < x < 1:
                sinks[place] = peak * (x / mode) ** (a - 1) * ((1 - x) / (1 - mode)) ** (b - 1)
        if sinks.any():
            mass, pool = mass + pool * sinks / sinks.sum(), 0
        for place, (name, *_) in enumerate(organs):
            if name == "blade" and ages[place] < values["blade_lifespan"]:
                area += mass[place] / values["blade_mass_per_area"]
        cover = 1 - np.exp(-values["extinction"] * area / values["ground_area"])
        pool += energy * values["efficiency"] * values["ground_area"] * cover
        clock += tick
    return mass


def final(problem):
    table = pj.simulate(problem).predictions
    return table[table["time"] == STEPS].groupby("output")["mean"].apply(list)


@pytest.mark.parametrize(
    ("weather", "clock"), [(None, "cycles"), (WEATHER, "cycles"), (WEATHER, "thermal")]
)
def test_masses_follow_the_definition(weather, clock):
    ticks = WEATHER["tmean"].clip(0) if clock == "thermal" else np.ones(STEPS)
    energies = np.ones(STEPS) if weather is None else 0.48 * WEATHER["radiation"]
    expected, found = by_hand(ORGANS, ticks, energies), final(plant(None, weather, clock=clock))
    np.testing.assert_allclose(found["blade"], expected[:4], rtol=1e-12)
    np.testing.assert_allclose(found["cob"], [0, 0, expected[4]], rtol=1e-12)
    np.testing.assert_allclose(found["blade_total"], expected[:4].sum(), rtol=1e-12)


LEAVES = {
    "organogenesis": "leaf_appearance",
    "phytomer": ["blade"],
    "single": ["cob"],
    "durations": {"blade": 4, "cob": 30},
    "max_leaves": 5,
}
LAW = {"emergence": 1, "first_phase": 3, "phyllochron_1": 2, "phyllochron_2": 4}


def test_phytomers_appear_by_the_count_of_leaves():
    organs = [("blade", 0, birth, 4) for birth in (1, 3, 6, 10, 14)] + [("cob", 1, 1, 30)]
    expected = by_hand(organs, WEATHER["tmean"].clip(0), 0.48 * WEATHER["radiation"])
    found = final(plant(None, WEATHER, VALUES | LAW, **LEAVES))
    np.testing.assert_allclose(found["blade"] + found["cob"], expected, rtol=1e-12)


def test_a_table_has_no_parameters_of_leaf_appearance():
    with pytest.raises(pj.InputError, match="unknown parameter 'phyllochron_1'"):
        plant(values=VALUES | {"phyllochron_1": 30})


NOISY = plant(values=VALUES | {"production_sd": 0.3}).inference.dataset


@jax.jit
@jax.grad
def leak(values, noise):
    """As a gradient in `kept`, the mass in excess of the seed and all production, and the rest."""
    path = NOISY.ssm(0, values["parameters"]).path(None, noise)
    held = path["mass"][STEPS].sum() + path["pool"][STEPS]
    made = values["parameters"]["seed_mass"] + path["production"][: STEPS + 1].sum()
    return values["kept"] * jax.lax.stop_gradient(held / made - 1) + held


sizes = st.floats(1e-3, 1e3)
shapes = st.just(1.0) | st.floats(1, 300)


@given(
    st.fixed_dictionaries(
        {name: shapes if name[-2:] in ("_a", "_b") else sizes for name in VALUES}
        | {"cob_sink": st.just(0.0) | sizes}
    ),
    st.integers(0, 100),
)
def test_mass_is_conserved_and_gradients_are_finite(values, seed):
    noise = np.random.default_rng(seed).normal(size=(len(NOISY.clock), 1))
    found = leak({"parameters": values, "kept": 0.0}, noise)
    assert abs(found["kept"]) < 1e-13
    assert np.isfinite(list(found["parameters"].values())).all()


def test_gradients_where_a_step_falls_exactly_on_each_birth_and_end():
    weather = WEATHER.assign(tmean=2.0)  # mid-steps at 1, 3, 5, …
    law = {"emergence": 1.0, "first_phase": 20.0, "phyllochron_1": 2.0, "blade_lifespan": 9.5}
    data = pd.DataFrame({"time": STEPS, "rank": range(1, 6), "blade": [1.0, 2, 3, 2, 1]})
    shapes = {"cob_a": 1.5, "cob_b": 1.2}
    settings = LEAVES | {"durations": {"blade": 4, "cob": 20}}
    problem = plant(data, weather, VALUES | law | shapes, {"blade": "normal"}, **settings)
    at = {name: float(value) for name, value in (VALUES | law | shapes).items()}
    both = jax.jit(jax.value_and_grad(problem.log_likelihood))
    gradient = both(at)[1]
    assert np.isfinite(list(gradient.values())).all()
    # A sink whose `a` is under 2 has a corner at birth, so the births have no two-sided slope.
    for name in at.keys() - {"emergence", "phyllochron_1"}:
        above, below = (float(both(at | {name: at[name] + step})[0]) for step in (1e-6, -1e-6))
        assert float(gradient[name]) == pytest.approx((above - below) / 2e-6, rel=1e-5, abs=1e-6)


@pytest.mark.slow
def test_the_field_beet(reference_data):
    problem = pj.load(reference_data / "greenlab/mle.toml")
    totals = pj.simulate(problem).predictions.set_index(["output", "time"])["mean"]
    published = {"blade_total": [1.1751, 22.839, 56.454], "root_total": [0.21617, 33.198, 196.95]}
    for output, masses in published.items():
        np.testing.assert_allclose(totals[output].loc[[17, 35, 64]], masses, rtol=0.003)
    fit = pj.fit(problem)
    assert fit.log_likelihood == pytest.approx(-51.382, abs=1e-3)
    names = ["efficiency", "ground_area", "root_sink", "blade_a", "root_a"]
    expected = [0.0058782, 1241.2, 426.5, 1.7782, 5.1163]
    np.testing.assert_allclose([fit.values[name] for name in names], expected, rtol=2e-4)


@pytest.mark.slow
def test_the_field_maize(reference_data):
    from benchmarks.hidden_production import field_maize

    fit = pj.fit(field_maize(reference_data), starts=4)
    correlation = fit.summary["parameters"]["error.blade.sheath.correlation"]
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(-512.7, abs=0.1)  # as the manual has them
    assert [correlation["lower"], correlation["upper"]] == pytest.approx([0.35, 0.73], abs=0.02)


def from_file(folder, text):
    (folder / "organs.csv").write_text(text, encoding="utf-8")
    return plant(organs=str(folder / "organs.csv"))


HEADER = "organ,rank,birth,duration\n"


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    rows = [
        f"{name.title()};{rank};{birth};{span}".replace(".", ",")
        for name, rank, birth, span in ORGANS
    ]
    text = "\ufeffOrgan;Rank;Birth;Duration\r\n" + "\r\n".join(rows[::-1])
    assert from_file(tmp_path, text).model.organs == plant().model.organs


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("blade,1,0,4\nblade,1,2,4", "row 3: blade of rank 1 is listed twice"),
        ("blade,2,0,4\nblade,1,2,4", "row 2: blade of rank 2 is born at 0, before that of rank 1"),
        ("blade,1,0,4\ncob,1.5,2,4", "row 3: the rank of cob must be a whole number"),
        ("blade,1,0,0", "row 2: the duration of blade must be above 0"),
        ("blade,1,,4", "row 2: birth is empty"),
        ("blade,1,soon,4", "row 2: birth 'soon' is not a number"),
        ("blade,1,0,4\nrank,1,0,4", "row 3: 'rank' has another meaning"),
        ("leaf,1,0,4", "no organ is a blade"),
    ],
)
def test_an_inconsistent_table_is_refused_with_its_row(tmp_path, rows, message):
    with pytest.raises(pj.InputError, match=f"organs.csv.*{message}"):
        from_file(tmp_path, HEADER + rows + "\n")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clock": "termal"}, "did you mean 'thermal'"),
        ({"organs": []}, "give either a table"),
        (LEAVES | {"durations": {"blade": 4}}, "expansion time of cob"),
        (LEAVES | {"max_leaves": 10**9}, "max_leaves must be"),
        (LEAVES | {"organs": ORGANS}, "replace `organs`"),
    ],
)
def test_faulty_settings_are_refused(settings, message):
    with pytest.raises(pj.InputError, match=f"settings: .*{message}"):
        plant(**settings)


@pytest.mark.parametrize(
    ("row", "clock", "absence"),
    [
        (
            {"time": 4, "rank": 3, "blade": 1},
            "cycles",
            "at time 4 the plant has no blade of rank 3",
        ),
        ({"time": 9, "rank": 2, "cob": 1}, "cycles", "no cob of rank 2"),
        ({"time": 9, "rank": 7, "blade": 1}, "cycles", "no blade of rank 7"),
        ({"time": 3, "cob_total": 1}, "cycles", "no cob_total;"),
        ({"time": 4, "cob_total": 1}, "thermal", "no cob_total;"),
    ],
)
def test_an_organ_that_does_not_exist(row, clock, absence):
    born = {"time": 5, "rank": 3, "blade": 0.5, "cob": 0.5}
    with pytest.raises(pj.InputError, match=f"row 1: .*{absence}"):
        plant(pd.DataFrame([born, row]), WEATHER, clock=clock)
    zero = {key: value if key in ("time", "rank") else 0 for key, value in row.items()}
    problem = plant(pd.DataFrame([born, zero]), WEATHER, clock=clock)
    assert problem.observations["value"].tolist() == [0.5, 0.5]


def test_where_a_birth_is_estimated_only_the_rank_is_checked():
    early = pd.DataFrame({"time": 1, "rank": [1, 5], "blade": [0.1, 0.2]})
    with pytest.raises(pj.InputError, match="no blade of rank 5"):
        plant(early, WEATHER, VALUES | LAW | {"emergence": 0}, **LEAVES)
    free = VALUES | LAW | {"phyllochron_2": {}}
    assert len(plant(early, WEATHER, free, **LEAVES).observations) == 2
    with pytest.raises(pj.InputError, match="no blade of rank 6"):
        plant(early.assign(rank=[1, 6]), WEATHER, free, **LEAVES)


def test_the_report_draws_the_sinks_and_the_production_even_if_the_summary_lacks_them():
    result = pj.simulate(plant())
    sinks, _ = result.summary["model_sections"]
    assert [curve["title"] for curve in sinks["curves"]] == ["blade", "cob"]
    assert [max(curve["y"]) for curve in sinks["curves"]] == pytest.approx([1, 4], rel=1e-3)
    page = render(result.summary, result.tables)
    assert "What each organ demands: cob" in page
    assert "The hidden production: production" in page
    del result.summary["model_sections"]
    assert render(result.summary, result.tables) == page
