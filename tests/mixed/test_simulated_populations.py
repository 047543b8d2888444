"""Populations simulated forward, from stated laws and from saved fits."""

import math

import numpy as np
import pandas as pd
import pytest
from mixed_lines import Straight

import plantjax as pj
from plantjax.cli.examples import examples
from plantjax.cli.outputs import WRITTEN
from plantjax.ssm.simulation import simulate

LAW = {"emergence": 150.0, "first_phase": 900.0, "phyllochron_1": 36.0, "phyllochron_2": 70.0}
LEAVES = examples()["leaf_appearance"]


def test_monte_carlo_and_sigma_points_against_a_log_normal_law():
    slope = {"start": 2, "random": {"law": "lognormal", "sd": 0.3}}
    problem = pj.Problem(Straight(), end=10, parameters={"level": 0, "slope": slope})
    row = pj.simulate(problem, runs=40_000, density=9, harvest=["y"]).harvest.iloc[0]
    law = 20 * math.exp(0.045) * np.array([1, math.sqrt(math.expm1(0.09))])
    assert [row["mean"], row.sd] == pytest.approx(law, abs=4 * row.mean_se)
    assert [row.unscented_mean, row.unscented_sd] == pytest.approx(law, rel=0.005)
    quantiles = 20 * np.exp(0.3 * np.array([-1.96, 0, 1.96]))
    assert [row.lower, row["median"], row.upper] == pytest.approx(quantiles, rel=0.015)
    assert [row.mean_per_m2, row.sd_per_m2] == pytest.approx([9 * row["mean"], 3 * row.sd])


def test_process_noise_joins_the_spread_between_plants():
    first = {"start": 9000, "random": {"law": "normal", "sd": 300}}
    parameters = {"initial_carbon": first, "decay": 0, "process_sd": 200}
    row = pj.simulate(pj.Problem("soil_carbon", end=4, parameters=parameters)).harvest.iloc[0]
    assert [row.unscented_mean, row.unscented_sd] == pytest.approx([10_600, 500])
    assert [row["mean"], row.sd] == pytest.approx([10_600, 500], abs=4 * row.mean_se)


def test_plants_that_fail_are_counted():
    pace = {"random": {"law": "normal", "sd": 36}}
    run = pj.simulate(pj.Problem("leaf_appearance", end=500, parameters={"phyllochron_1": pace}))
    assert not run.converged
    assert run.warnings[0].startswith(("15.", "16."))


def saved_fit(problem, values, errors):
    """What a saved fit holds, if its estimates have these standard errors."""
    rows = {}
    for name, value in values.items():
        margin = 1.959964 * errors.get(name, 0)
        rows[name] = {"estimate": value, "lower": value - margin, "upper": value + margin}
    covariance = np.diag([errors.get(name, 0) ** 2 for name in values])
    table = pd.DataFrame(covariance, list(values), list(values)).reset_index(names="parameter")
    summary = problem.description | {"parameters": rows, "fixed": {}, "converged": True}
    return pj.Result(summary, {"covariance": table.copy})


def leaf_fit(**changes):
    values = LAW | {f"random.{name}.sd": 0.1 for name in LAW} | {"error.leaves.sd": 0.5}
    values |= {"phyllochron_1[high]": values.pop("phyllochron_1"), "phyllochron_1[low]": 45.0}
    return saved_fit(pj.load(LEAVES / "config.toml"), values | changes, {})


def lines_of(groups, **parameters):
    units = pd.DataFrame({"unit": range(len(groups)), "group": list(groups)})
    return pj.Problem(Straight(), units=units, end=10, parameters=parameters)


def test_a_crop_carries_the_doubt_on_the_estimates():
    """y = level + 10 × slope. Plants differ by 4, and their mean is unsure by √(3² + 4²) = 5."""
    fitted = lines_of("a", level={}, slope={"random": "normal"})
    values = {"level": 50, "slope": 2, "random.slope.sd": 0.4}
    fit = saved_fit(fitted, values, {"level": 3, "slope": 0.4})
    run = pj.simulate(lines_of("a"), start_from=fit, runs=20_000, density=9, harvest=["y"])
    row = run.harvest.iloc[0]
    assert [row["mean"], row.sd] == pytest.approx([70, math.sqrt(41)], rel=0.02)
    assert [row.doubt_sd, row.unscented_sd] == pytest.approx([5, math.sqrt(41)], rel=0.07)
    assert row.sd_per_m2 == pytest.approx(math.sqrt(9 * 16 + 81 * 25), rel=0.07)


@pytest.mark.parametrize("random", [True, False])
@pytest.mark.parametrize("owner", ["fit", "config", None])
def test_a_level_that_the_fit_never_saw_is_drawn_from_its_prior(owner, random):
    def level(whose):
        return {"per": "group"} | ({"prior": "normal(80, 3)"} if whose == owner else {})

    fitted = lines_of("aab", level=level("fit"), slope={"random": "normal"} if random else {})
    values = {"level[a]": 50, "level[b]": 60, "slope": 2} | {"random.slope.sd": 0.4}
    values = {name: values[name] for name in fitted.inference.space.names}
    new, fit = lines_of("aac", level=level("config")), saved_fit(fitted, values, {})
    if not owner:
        with pytest.raises(pj.InputError, match=r"none for level\[c\]; give level a prior"):
            pj.simulate(new, start_from=fit)
        return
    run = pj.simulate(new, start_from=fit, runs=10_000 if random else 400)
    ends = run.predictions.query("time == 10").iloc[[0, -1]]
    assert ends["mean"].tolist() == pytest.approx([70, 100], abs=0.5)
    sds = (ends.upper - ends.lower) / 3.92
    assert sds.tolist() == pytest.approx([4, 5] if random else [0, 3], rel=0.12)
    assert "never saw them: level[c]" in " ".join(run.summary["notes"])


@pytest.mark.slow
def test_a_leaf_count_fit_drives_greenlab(tmp_path):
    crop = pj.load(LEAVES / "crop.toml")
    run = pj.simulate(crop, start_from=leaf_fit(), runs=256)
    ends = run.population.query("output == 'blade' and rank == 1 and time == 180")
    assert (run.converged, run.warnings, len(ends)) == (True, [], 2)
    assert (ends.sd > 0).all()
    assert run.harvest.unscented_mean.to_numpy() == pytest.approx(run.harvest["mean"], rel=0.01)
    assert set(run.tables) <= set(WRITTEN["simulate"])
    assert "At harvest" in run.save(tmp_path).read_text()

    # Off a round number, at which a blade would die exactly as a day begins.
    alike = leaf_fit(emergence=150.013, **{f"random.{name}.sd": 1e-9 for name in LAW})
    clones = pj.simulate(crop, start_from=alike, runs=256)
    assert clones.timing["compile"] == 0
    outputs = simulate(crop.starting_from(alike.values).inference, None, 1, 0)[1]
    assert clones.harvest["mean"].to_numpy() == pytest.approx(outputs["root_total"][:, 0, -1])
    assert clones.harvest.sd.max() < 1e-5


def test_a_population_is_never_carried_over_wrongly():
    def grow(**parameters):
        problem = pj.Problem("leaf_appearance", end=500, parameters=parameters)
        return pj.simulate(problem, start_from=leaf_fit(), runs=10)

    with pytest.raises(pj.InputError, match="a phyllochron_1 for each nitrogen"):
        grow()
    with pytest.raises(pj.InputError, match="lognormal in the fit but normal here"):
        grow(phyllochron_1=36, emergence={"random": "normal"})
    assert "but this config fixes it" in grow(phyllochron_1=36).summary["notes"][0]
    with pytest.raises(pj.InputError, match="no parameter is random"):
        pj.simulate(pj.load(LEAVES / "crop.toml"))
