"""Whether a fit includes model error, and what starts from that fit."""

import numpy as np
import pandas as pd
import pytest
from dense import END, Crop, dataset, estimated, season, trajectory
from scipy import stats

import plantjax as pj

pytestmark = pytest.mark.slow

FACTORS = [0.8, 0.9, 0.95, 1.05, 1.1, 1.25]
GRAIN = trajectory()[0][-1]


@pytest.fixture(scope="module")
def fit():
    return pj.fit(estimated(dataset(FACTORS)))


def grain(result):
    return result.forecast.set_index("output").loc["grain"]


def test_model_error_is_included_and_measured_where_units_differ(fit):
    record = fit.summary["model_error"]
    assert (record["status"], record["aicc_with"]) == ("included", pytest.approx(fit.aicc))
    assert record["aicc_with"] < record["aicc_without"]
    rows = fit.estimates.set_index("parameter")
    for name, truth in {
        "model_error.grain.sd": np.log(FACTORS).std(),
        "error.leaf.sd": 0.03,
    }.items():
        assert rows.lower[name] < truth < rows.upper[name]
    found = estimated(dataset(FACTORS)).log_likelihood(fit.values)
    assert found == pytest.approx(fit.log_likelihood, abs=1e-3)


def test_model_error_is_left_out_where_units_do_not_differ():
    fits = [pj.fit(estimated(dataset([1] * 6, seed))) for seed in range(12)]
    assert sum(own.summary["model_error"]["status"] == "included" for own in fits) <= 1
    plain = pj.fit(estimated(dataset([1] * 6), model_error=False))
    assert (fits[0].values, plain.summary["model_error"]) == (plain.values, {"status": "off"})


def test_the_report_scores_the_model_alone_and_leads_with_the_harvest(fit, tmp_path):
    residuals = fit.residuals[fit.residuals.unit == "u5"]
    assert (residuals.observed > 1.1 * residuals.predicted).all()
    last = fit.predictions.query(f"time == {END} and output == 'grain'")
    # Each unit has ten measurements, with errors of 3%.
    np.testing.assert_allclose(last["mean"], np.multiply(FACTORS, GRAIN), rtol=0.05)
    np.testing.assert_allclose(last["model"], GRAIN, rtol=0.05)
    page = fit.save(tmp_path).read_text()
    assert page.index("<h2>How well it fits") < page.index("grain · u0") < page.index("leaf · u0")
    assert all(f"grain · u{unit}" in page for unit in range(6))
    assert "has not been checked on other units" in page
    assert pj.load_result(tmp_path) == fit


def test_a_season_that_runs_ahead_gets_a_higher_and_narrower_forecast(fit):
    new = estimated(season(1.2, times=(3, 7, 12, 16)))
    before, after = (pj.forecast(new, as_of=at, start_from=fit, draws=512) for at in (0, 16))
    assert grain(before)["lower"] < 0.8 * GRAIN < 1.25 * GRAIN < grain(before)["upper"]
    assert grain(before)["mean"] == pytest.approx(grain(before)["median"], rel=0.05)
    assert grain(after)["lower"] < 1.2 * GRAIN < grain(after)["upper"]
    assert grain(after)["sd"] < grain(before)["sd"] / 2
    # An output that was never measured is no surer than the others, but a clock is exact.
    sds = before.forecast.set_index("output").eval("(q75 - q25) / median")
    assert (sds["total"] > 0.7 * sds["grain"], sds["age"]) == (True, 0)
    off = pj.forecast(estimated(season(), False), as_of=0, start_from=fit, draws=512)
    assert any("model_error = false leaves out" in note for note in off.summary["notes"])


def test_a_forecast_in_steps_is_that_of_all_the_data_and_leaves_the_model_error_as_it_was(fit):
    new = estimated(season(1.2, times=(3, 7, 12, 16)))
    direct, first = (pj.forecast(new, as_of=at, start_from=fit) for at in (16, 7))
    second = pj.forecast(new, as_of=16, start_from=first)
    for column in ("median", "lower", "upper"):
        assert grain(second)[column] == pytest.approx(
            grain(direct)[column], abs=0.3 * grain(direct)["sd"]
        )
    columns = ["estimate", "lower", "upper"]
    before, after = (own.estimates.set_index("parameter")[columns] for own in (fit, second))
    names = [name for name in fit.values if name.startswith("model_error")]
    # Each step takes quantiles of 4,096 draws, with an error of up to 2%.
    np.testing.assert_allclose(after.loc[names], before.loc[names], rtol=0.08)
    learnt = pj.filter(new, "convolution", start_from=fit).estimates.set_index("parameter")
    assert learnt.lower["model_error.days"] > before.lower["model_error.days"] / 3


def test_a_fit_to_two_units_gives_only_other_units_the_default():
    table = dataset([1, 1, 1])
    small = pj.fit(estimated(table, exclude=["u2"]))
    assert small.summary["model_error"]["status"] == "not measurable"
    first = pj.forecast(estimated(table), as_of=0, start_from=small)
    second = pj.forecast(estimated(table), as_of=0, start_from=first)
    early = estimated(table[(table.unit == "u2") & (table.time < 5)])
    filtered = pj.filter(early, "convolution", start_from=small)
    assert pj.forecast(early, start_from=filtered).summary["model_error"]["status"] == "default"
    for made in (first, second):
        rows = made.forecast.query("output == 'grain'").set_index("unit")
        assert np.log(rows.q75 / rows.q25)["u2"] / 1.349 == pytest.approx(0.3, rel=0.05)
        assert (rows["sd"] / rows["mean"])["u0"] < 0.05
        assert any("default model error of up to 30%" in note for note in made.summary["notes"])


def test_model_error_that_is_asked_for_is_never_dropped():
    for entry, message in (
        (True, "name those that have model error"),
        ({"power": 0, "grain": {"sd": 0.2}}, "needs the `size`"),
    ):
        with pytest.raises(pj.InputError, match=message):
            pj.simulate(pj.Problem(Crop(), end=END, errors={"model_error": entry}))


class Thirsty(pj.Curve):
    rate: float = pj.parameter(1.0)

    def outputs(self, time):
        return {"mass": self.rate * time, "potential": -self.rate * time}


def test_an_output_that_is_always_negative_errs_in_size_with_the_others():
    shape = {"power": 1, "days": 9, "mass": {"sd": 0.2}, "potential": {"sd": 0.2}}
    errors = {name: {"law": "normal", "sd": 0.1} for name in ("mass", "potential")}
    table = pd.DataFrame({"time": [10.0], "mass": [12.0], "potential": [-12.0]})
    found = pj.Problem(Thirsty(), table, errors=errors | {"model_error": shape}).log_likelihood()
    covariance = 4 * np.array([[1, -0.5], [-0.5, 1]]) + 0.01 * np.eye(2)
    assert found == pytest.approx(stats.multivariate_normal.logpdf([2, -2], cov=covariance))


def test_one_harvest_in_each_unit_cannot_measure_model_error():
    table = dataset(FACTORS).query(f"time == {END}")
    assert pj.fit(estimated(table)).summary["model_error"]["status"] == "not measurable"


def test_a_method_that_cannot_take_model_error_says_that_the_data_call_for_it():
    result = pj.fit(estimated(dataset(FACTORS)), "gls")
    assert result.summary["model_error"]["status"] == "left out"
    assert "gls cannot take it" in result.warnings[0]


@pytest.mark.parametrize(
    "options",
    [{"method": "icpf", "bootstrap": 0}, {"bootstrap": 40}, {"each": "site"}, {"profile": True}],
    ids=str,
)
def test_other_ways_to_fit_include_model_error_too(fit, options, tmp_path):
    table = dataset(FACTORS * 2).assign(site=lambda rows: rows.index // 36)
    result = pj.fit(estimated(table if "each" in options else table[:36]), **options)
    assert result.summary["model_error"]["status"] == "included"
    rate = next(value for name, value in result.values.items() if name.startswith("rate"))
    assert rate == pytest.approx(fit.values["rate"], abs=0.05)
    result.save(tmp_path)


def test_a_population_needs_model_error_only_for_what_its_random_parameters_miss(tmp_path):
    errors = {"leaf": "lognormal", "grain": "lognormal"}
    random = {"rate": {"random": {"law": "lognormal", "sd": 0.2}}}
    fixed = {output: {"law": "lognormal", "sd": 0.03} for output in errors}
    design = dataset([1] * 12)
    own = pj.simulate(pj.Problem(Crop(), design, parameters=random, errors=fixed), runs=20)
    factors = np.repeat(np.exp(np.random.default_rng(0).normal(0, 0.2, 12)), 6)
    for table, status in (
        (own.observations, "not needed"),
        (own.observations.assign(grain=lambda rows: rows.grain * factors), "included"),
    ):
        free = {"rate": {"random": "lognormal"}, "filling": {}}
        result = pj.fit(pj.Problem(Crop(), table, parameters=free, errors=errors))
        assert result.summary["model_error"]["status"] == status
    assert result.values["model_error.grain.sd"] == pytest.approx(np.log(factors).std(), rel=0.3)
    result.save(tmp_path)


def test_contrasts_between_genotypes_cover_when_plots_differ():
    """A plot's harvests are not independent, so they say less than as many plots would.

    There are eight genotypes, each in twelve plots.
    """
    covered = {"auto": [], False: []}
    for seed in range(40):
        plots = np.exp(np.random.default_rng(1000 + seed).normal(0, 0.1, 96))
        table = dataset(plots, seed).assign(genotype=lambda rows: rows.index // 72)
        for switch, found in covered.items():
            errors = {"leaf": "lognormal", "model_error": switch}
            free = {"rate": {"per": "genotype"}}
            own = pj.fit(
                pj.Problem(Crop(), table, parameters=free, errors=errors, outputs=["leaf"])
            )
            rates, matrix = own.estimates.estimate[:8], own.covariance.iloc[:8, 1:9].to_numpy()
            for a, b in zip(*np.triu_indices(8, 1), strict=True):
                sd = np.sqrt(matrix[a, a] + matrix[b, b] - 2 * matrix[a, b])
                found.append(abs(rates[a] - rates[b]) < 1.96 * sd)
    assert 0.9 <= np.mean(covered["auto"]) <= 0.98
    assert np.mean(covered[False]) < 0.8


def test_simulated_runs_carry_the_uncertainty_of_a_fit():
    table = season(1)[["time", "leaf"]]
    problem = pj.Problem(Crop(), table, parameters={"rate": {}}, errors={"leaf": "normal"})
    line = pj.fit(problem)
    row = line.estimates.iloc[0]
    for listed in ({"rate": {}}, {}):
        again = pj.Problem(Crop(), table, parameters=listed, errors={"leaf": "normal"})
        runs = pj.simulate(again, start_from=line).trajectories.query("output == 'leaf'")
        rates = (runs[runs.time == 20].value.to_numpy() - 5) / 20
        assert (len(rates), rates[0]) == (200, pytest.approx(row["estimate"]))
        np.testing.assert_allclose(
            pd.Series(rates).quantile([0.025, 0.975]),
            [row["lower"], row["upper"]],
            atol=0.15 * row["sd"],
        )
