"""`per` on several columns, entries for single levels, and contrasts."""

import itertools

import additive
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import tabled
from additive import Additive, LeastSquares
from scipy import stats

import plantjax as pj

ROWS = additive.trial().drop(index=[0, 1, 10, 20])
FIXED = {"variety[B]": 0.5}
NUMBERS = ["estimate", "lower", "upper", "p_value"]
WIDE = {"prior": "normal(5, 30)"}


def problem(rows=ROWS, sd=None, common=None, **entries):
    parameters = {
        "environment": {"per": ["site", "year"], **(common or {})},
        "variety": {"per": "genotype", **(common or {})},
        "rate": common or {},
    }
    errors = {"mass": {"law": "normal"} | ({"sd": sd} if sd else {}), "model_error": False}
    return pj.Problem(Additive(), rows, parameters=parameters | entries, errors=errors)


def assert_contrasts(table, exact, tolerance):
    assert len(table)
    for row in table.to_dict("records"):
        wanted = exact.contrast(row["parameter"], row["reference"])
        margin = wanted[2] - wanted[0]
        assert [row[key] for key in NUMBERS[:3]] == pytest.approx(
            wanted[:3], abs=tolerance * margin
        )
        assert row["p_value"] == pytest.approx(wanted[3], abs=tolerance)


def assert_estimates(result, exact, tolerance):
    found = result.estimates.set_index("parameter").loc[exact.values.index]
    sds = np.sqrt(np.diag(exact.covariance))
    assert (abs(found["estimate"] - exact.values) < tolerance * sds).all()
    np.testing.assert_allclose(found["sd"], sds, rtol=tolerance)


@pytest.fixture(scope="module")
def fit():
    return pj.fit(problem(**FIXED))


def test_levels_are_named_by_their_columns_and_a_fixed_one_is_not_free():
    table = problem(**FIXED).parameters.set_index("parameter")
    assert "environment[north:2021]" in table.index
    assert table.loc["variety[B]", ["free", "value"]].tolist() == [False, 0.5]
    assert table.loc["variety[A]", "free"]


def test_a_level_has_its_own_start_bounds_or_prior():
    own = {
        "variety[A]": {"start": 3},
        "variety[B]": {"bounds": [6, 8]},
        "variety[C]": {"prior": "uniform(-4, 0)"},
    }
    table = problem(common={"bounds": [-5, 20]}, **own).parameters.set_index("parameter")
    found = table.loc[list(own), ["value", "lower", "upper"]].to_numpy().tolist()
    assert found == [[3, -5, 20], [7, 6, 8], [-2, -4, 0]]


def test_a_colon_in_a_level_is_kept_unless_two_levels_would_share_a_name():
    rows = ROWS.replace({"site": {"north": "a:1"}})
    assert (
        "environment[a:1:2021]"
        not in problem(rows, **{"environment[a:1:2021]": 9}).inference.space.names
    )
    rows = rows.replace({"site": {"south": "a"}}).astype({"year": str})
    rows.loc[rows["site"] == "a", "year"] = "1:2021"
    with pytest.raises(pj.InputError, match="would both be named 'a:1:2021'"):
        problem(rows)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (
            {"environment[nort:2021]": 1},
            "no unit has the site:year 'nort:2021'; did you mean 'north:2021'",
        ),
        ({"variety[Z]": 1}, "no unit has the genotype 'Z'; the levels are A, B, C"),
        ({"environment[north][2021]": 1}, r'a colon, as in "environment\[north:2021\]"'),
        ({"rate[north]": 1}, "rate has no levels"),
        ({"varety[A]": 1}, "did you mean 'variety'"),
        ({"variety[A]": {"per": "site"}}, "but no `per`"),
        ({"variety": {"per": ["site", "site"]}}, "listed twice"),
        ({"variety": {"per": ["site", "yaer"]}}, "did you mean 'year'"),
        ({"noise": {"per": "site"}, "noise[north]": -1}, r"noise\[north\]: -1 is outside"),
        ({"rate": {"per": "site", "random": "normal"}, "rate[north]": 1}, "cannot be fixed"),
    ],
)
def test_a_faulty_entry_is_named(entries, message):
    with pytest.raises(pj.InputError, match=message):
        problem(**entries)


def test_estimates_and_contrasts_are_those_of_least_squares(fit):
    exact = LeastSquares(ROWS, FIXED)
    assert_estimates(fit, exact, 0.002)
    assert_contrasts(fit.contrasts, exact, 0.002)
    assert set(fit.contrasts["reference"]) == {"environment[north:2020]", "variety[B]"}
    assert fit.summary["fixed"]["variety[B]"]["value"] == 0.5


@pytest.mark.slow
def test_the_report_and_the_saved_folder_have_the_contrasts(fit, tmp_path):
    fit.save(tmp_path / "fit")
    assert "variety[A] − variety[B]" in (tmp_path / "fit/report.html").read_text(encoding="utf-8")
    pd.testing.assert_frame_equal(pj.load_result(tmp_path / "fit").contrasts, fit.contrasts)


@pytest.mark.slow
def test_the_likelihood_keeps_a_fixed_level(fit):
    values = fit.values | FIXED
    environment = "environment[" + ROWS["site"] + ":" + ROWS["year"].astype(str) + "]"
    mean = environment.map(values) + ("variety[" + ROWS["genotype"] + "]").map(values)
    mean += values["rate"] * ROWS["time"]
    exact = stats.norm.logpdf(ROWS["mass"], mean, values["error.mass.sd"]).sum()
    assert problem(**FIXED).log_likelihood(fit.values) == pytest.approx(exact)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "tolerance"), [("gls", 0.01), ("importance", 0.1)])
def test_other_methods_agree(method, tolerance):
    result = pj.fit(problem(sd=additive.SD, common=WIDE, **FIXED), method)
    exact = LeastSquares(ROWS, FIXED, additive.SD)
    assert_estimates(result, exact, tolerance)
    assert_contrasts(result.contrasts, exact, tolerance)


@pytest.mark.slow
def test_em_and_a_joint_filter_keep_a_fixed_level():
    rows = additive.trial(years=[2020], noise=0.2)
    noisy = problem(rows, additive.SD, WIDE, noise=0.2, **FIXED)
    exact = LeastSquares(rows, FIXED, additive.SD, 0.2)
    assert_estimates(pj.filter(noisy, "ekf", joint=True), exact, 0.03)
    result = pj.fit(noisy, "smc-em")
    assert_estimates(result, exact, 0.2)
    assert_contrasts(result.contrasts, exact, 0.2)


@pytest.mark.slow
def test_a_mixed_model_keeps_a_fixed_level():
    rows = additive.trial(years=[2020])
    mixed = problem(rows, additive.SD, rate={"random": {"law": "normal", "sd": 1e-4}}, **FIXED)
    assert_contrasts(pj.fit(mixed).contrasts, LeastSquares(rows, FIXED, additive.SD), 0.02)


@pytest.mark.slow
def test_separate_fits_keep_a_fixed_level():
    by_site = pj.fit(problem(**FIXED), each="site")
    for site, rows in ROWS.groupby("site"):
        own = by_site.contrasts[by_site.contrasts["parameter"].str.endswith(f"[{site}]")]
        plain = own.replace(rf"\[{site}\]$", "", regex=True)
        assert_contrasts(plain, LeastSquares(rows, FIXED), 0.005)
    # All the units of genotype B have their level fixed.
    by_genotype = pj.fit(problem(environment=10, **FIXED), each="genotype")
    rows = ROWS[ROWS["genotype"] == "B"]
    slope = (rows["mass"] - 10.5) @ rows["time"] / (rows["time"] ** 2).sum()
    assert by_genotype.values["rate[B]"] == pytest.approx(slope, rel=1e-4)
    assert "variety[B]" not in by_genotype.values
    first = by_genotype.predictions.query("unit == 'north-2020-B' and time == 0")
    assert first[["lower", "upper"]].to_numpy() == pytest.approx(10.5)


@pytest.mark.slow
def test_a_later_run_takes_the_fixed_level_from_the_fit(fit):
    runs = pj.simulate(problem(), start_from=fit, runs=2000).predictions
    row = runs.query("unit == 'south-2021-B' and time == 0").iloc[0]
    wanted = fit.summary["parameters"]["environment[south:2021]"]
    ends = [wanted["lower"] + 0.5, wanted["upper"] + 0.5]
    # The tolerance is three Monte Carlo sds.
    assert [row["lower"], row["upper"]] == pytest.approx(ends, abs=0.18 * wanted["sd"])
    again = ROWS.assign(unit=ROWS["unit"] + " again", mass=ROWS["mass"] + 0.01)
    scored = pj.evaluate(problem(again), start_from=fit).held_out
    assert scored["predicted"].to_numpy() == pytest.approx(fit.residuals["predicted"], abs=1e-6)


@pytest.mark.slow
def test_folds_and_sensitivity_keep_a_fixed_level():
    scored = pj.evaluate(problem(**FIXED)).held_out.query("unit == 'south-2021-B'")
    exact = LeastSquares(ROWS[ROWS["unit"] != "south-2021-B"], FIXED).values
    wanted = exact["environment[south:2021]"] + 0.5 + exact["rate"] * scored["time"]
    assert scored["predicted"].to_numpy() == pytest.approx(wanted, abs=1e-3)
    studied = pj.sensitivity(problem(**FIXED), "morris").sensitivity["unit"]
    assert not studied.str.endswith("B").any()


@pytest.mark.slow
def test_a_level_of_a_knot_or_of_a_factor_is_fixed():
    knots = np.array([0.8, 0.6, 0.3, 0.1])
    rows = pd.concat([tabled.measured(knots, 0, "a"), tabled.measured(0.5 * knots, 1, "b")])

    def fitted(parameters):
        errors = {"value": "normal", "model_error": False}
        result = pj.fit(pj.Problem(tabled.Response(), rows, parameters=parameters, errors=errors))
        return result.knots.set_index(["level", "x"])

    table = fitted({"share.factor": {"per": "unit"}, "share.factor[a]": 0.9})
    assert table.loc["a", "upper"].tolist() == pytest.approx(0.9 * knots)
    curve, values = tabled.design(np.arange(31)) @ knots, rows.query("unit == 'b'")["value"]
    assert table.loc[("b", 0), "estimate"] == pytest.approx(0.8 * curve @ values / (curve @ curve))
    table = fitted({"share": {"per": "unit"}, "share(10)[a]": 0.55})
    assert table.loc[("a", 10), ["lower", "upper"]].tolist() == [0.55, 0.55]
    exact = np.linalg.lstsq(tabled.design(np.arange(31)), values)[0]
    assert table.loc["b", "estimate"].tolist() == pytest.approx(exact, abs=1e-4)
    with pytest.raises(pj.InputError, match=r'parameters: "share\(0\)\[a\]", "share\(10\)'):
        fitted({"share": {"per": "unit"}, "share[a]": 0.5})


def two_sets():
    first = additive.trial(["n", "s"], [2020], "AB")
    return pd.concat([first, additive.trial(["e", "w"], [2020], "CD", seed=1)], ignore_index=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fixed", "pairs"),
    [
        ({"environment[n:2020]": 10, "environment[w:2020]": 10}, ["e-w", "s-n", "B-A", "D-C"]),
        ({"variety[B]": 0, "environment[w:2020]": 10}, ["e-w", "s-n", "A-B", "D-C"]),
    ],
)
def test_sets_that_share_no_level_have_a_reference_each(fixed, pairs):
    table = pj.fit(problem(two_sets(), **fixed)).contrasts
    initials = [table[key].str.extract(r"\[(.)")[0] for key in ("parameter", "reference")]
    assert (initials[0] + "-" + initials[1]).tolist() == pairs
    assert_contrasts(table, LeastSquares(two_sets(), fixed), 0.02)


@pytest.mark.slow
def test_a_fixed_level_with_no_observation_is_no_reference():
    units = ROWS.drop(columns=["time", "mass"]).drop_duplicates()
    rows = ROWS[ROWS["genotype"] != "A"]
    parameters = {"environment": {"per": ["site", "year"]}, "variety": {"per": "genotype"}}
    parameters |= {"rate": {}} | {"variety[A]": 9} | FIXED
    errors = {"mass": "normal", "model_error": False}
    unseen = pj.Problem(Additive(), rows, units=units, parameters=parameters, errors=errors)
    table = pj.fit(unseen).contrasts
    assert table["reference"].tolist()[-1] == "variety[B]"


class Kinked(pj.Curve):
    site: float = pj.parameter(10.0, bounds=(0, None))
    speed: float = pj.parameter(1.0, bounds=(0, None))

    def outputs(self, time):
        late = 100 * jnp.maximum(self.speed * time - 30, 0)
        return {"y": self.site * self.speed * jnp.minimum(time, 8) + late}


@pytest.mark.slow
def test_a_level_at_a_kink_does_not_inflate_its_contrast():
    cells = itertools.product((10, 11), (2, 2.5, 3), (1, 3, 9, 12))
    rows = pd.DataFrame(cells, columns=["s", "g", "time"])
    true = rows.eval("s * g") * rows["time"].clip(upper=8)
    true += 100 * rows.eval("g * time - 30").clip(lower=0)
    rows["y"] = true + np.random.default_rng(0).normal(0, 0.2, len(rows))
    rows["unit"] = rows["s"].astype(str) + rows["g"].astype(str)
    parameters = {"site": {"per": "s"}, "speed": {"per": "g"}}
    errors = {"y": "normal", "model_error": False}
    result = pj.fit(pj.Problem(Kinked(), rows, parameters=parameters, errors=errors))
    row = result.contrasts.iloc[1]
    level, reference = result.estimates.iloc[3], result.estimates.iloc[2]
    assert (row["parameter"], row["reference"]) == (level["parameter"], reference["parameter"])
    # The reference is much less certain than the level, so it decides the width.
    width = reference["upper"] - reference["lower"]
    assert row["upper"] - row["lower"] == pytest.approx(width, rel=0.1)
    assert row["p_value"] < 1e-20


@pytest.mark.slow
def test_a_saved_fit_is_not_read_with_its_columns_in_another_order(fit):
    turned = problem(environment={"per": ["year", "site"], **WIDE})
    with pytest.raises(pj.InputError, match=r'write per = \["site", "year"\]'):
        pj.simulate(turned, start_from=fit)
