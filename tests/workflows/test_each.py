import numpy as np
import pandas as pd
import pytest
import straight_lines as lines
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import plantjax as pj
from benchmarks import plots
from plantjax.cli.examples import examples
from plantjax.estimation import peaks
from plantjax.runtime.compiling import Executable
from plantjax.workflows.each import fitting as each
from plantjax.workflows.each.grouping import IndexLists

NUMBERS = ["estimate", "sd", "lower", "upper"]
PRIORS = {"level": {"prior": "normal(5, 0.4)"}, "slope": {"prior": "normal(2, 1)"}}


def of(fit, unit):
    return fit.estimates[fit.estimates["unit"] == unit].set_index("parameter")[NUMBERS]


def assert_same(first, second, within):
    """Within a share of each interval's width."""
    widths = (first["upper"] - first["lower"]).to_numpy()[:, None]
    ends = ["estimate", "lower", "upper"]
    assert (abs(first[ends].to_numpy() - second[ends].to_numpy()) <= within * widths).all()


@pytest.mark.parametrize("method", ["mle", "gls"])
def test_each_plot_gets_its_own_regression(method):
    rows = lines.table(40)
    fit = pj.fit(lines.problem(rows), method, each="unit")
    assert list(fit.estimates.columns) == ["unit", "parameter", *NUMBERS, "status"]
    assert fit.converged
    for unit, own in rows.groupby("unit"):
        line, found = stats.linregress(own["time"], own["y"]), of(fit, unit)
        margin = stats.t.ppf(0.975, len(own) - 2) * line.stderr
        assert found.loc["level", "estimate"] == pytest.approx(line.intercept, abs=1e-4)
        assert found.loc["slope", ["lower", "upper"]].tolist() == pytest.approx(
            [line.slope - margin, line.slope + margin], abs=0.01 * margin
        )
        block = fit.covariance[fit.covariance["unit"] == unit].set_index("parameter")
        expected = -own["time"].mean() * line.stderr**2
        assert block.loc["level", "slope"] == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_a_plot_is_fitted_as_it_would_be_alone_whatever_its_neighbours(monkeypatch):
    trial = plots.simulated("grass", 12)
    rows, error = trial.observations, {"law": "combined"}
    rows.loc[(rows["unit"] == "plot00003") & (rows["time"] == 10), "biomass"] = 0
    together = pj.fit(trial.problem(error), each="unit")
    assert set(together.status["status"]) >= {"ok", "on bound"}

    # Other neighbours, a thousand times as heavy, and stacks of another size.
    kept = rows["unit"].isin(["plot00003", "plot00007"])
    others = (
        rows[~kept]
        .head(30)
        .assign(unit=lambda t: "a" + t["unit"], biomass=lambda t: 1e3 * t["biomass"])
    )
    monkeypatch.setattr(each, "stack_size", lambda: 2)
    moved = pj.fit(
        trial._replace(observations=pd.concat([others, rows[kept]])).problem(error), each="unit"
    )
    for unit in ("plot00003", "plot00007"):
        assert_same(of(together, unit), of(moved, unit), 1e-9)

    alone = pj.fit(trial._replace(observations=rows[rows["unit"] == "plot00003"]).problem(error))
    assert_same(of(together, "plot00003"), alone.estimates, 0.005)
    own = together.predictions[together.predictions["unit"] == "plot00003"]
    np.testing.assert_allclose(own["upper"], alone.predictions["upper"], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mle", "gls", "posterior"])
def test_a_unit_that_fails_gets_a_status_and_harms_no_other(method, tmp_path):
    rows = lines.table(3)
    units = pd.DataFrame({"unit": ["=1+1", "p0000", "p0001", "p0002"], "bad": [0, 0, 1, 0]})
    error, known = {"law": "normal", "sd": 0.3}, {"broken": {"column": "bad"}}
    fit = pj.fit(lines.problem(rows, error, units, **PRIORS, **known), method, each="unit")
    assert fit.status["status"].tolist() == ["no data", "ok", "failed", "ok"]
    assert not fit.converged
    assert "1 of 4 fits failed: p0001" in fit.warnings[0]
    assert of(fit, "p0001").isna().all(axis=None)
    assert fit.predictions["mean"].isna().eq(fit.predictions["unit"].isin(["=1+1", "p0001"])).all()

    good = lines.problem(
        rows[rows["unit"] != "p0001"], error, units.assign(bad=0)[1::2], **PRIORS, **known
    )
    assert_same(of(fit, "p0002"), of(pj.fit(good, method, each="unit"), "p0002"), 1e-9)
    assert "Estimates by unit" in fit.save(tmp_path).read_text("utf-8")
    assert pj.load_result(tmp_path) == fit


def test_an_exception_in_a_stack_fails_only_the_plot_that_raised_it(monkeypatch):
    search = peaks.highest_peak

    def fragile(objective, *rest):
        if objective.space.start.max() > 1e3:
            raise np.linalg.LinAlgError("no eigenvalues")
        return search(objective, *rest)

    monkeypatch.setattr(peaks, "highest_peak", fragile)
    rows = lines.table(40)
    rows.loc[rows["unit"] == "p0017", "y"] *= 1e6
    status = pj.fit(lines.problem(rows), each="unit").status.set_index("unit")
    assert status.index[status["status"] != "ok"].tolist() == ["p0017"]
    assert "no eigenvalues" in status.loc["p0017", "warning"]


def test_each_posterior_is_the_conjugate_one():
    rows = lines.table(3)
    fit = pj.fit(
        lines.problem(rows, {"law": "normal", "sd": 0.3}, **PRIORS), "posterior", each="unit"
    )
    design, precision = np.vander(lines.TIMES, 2, increasing=True) / 0.3, np.diag([0.4**-2, 1])
    covariance = np.linalg.inv(design.T @ design + precision)
    sd = np.sqrt(np.diag(covariance))
    for unit, own in rows.groupby("unit"):
        mean = covariance @ (design.T @ own["y"] / 0.3 + precision @ [5, 2])
        assert (abs(of(fit, unit)["estimate"] - mean) < 0.06 * sd).all()
        np.testing.assert_allclose(of(fit, unit)["sd"], sd, rtol=0.05)
        assert fit.samples[f"slope[{unit}]"].mean() == pytest.approx(mean[1], abs=0.15 * sd[1])


def test_groups_in_lockstep_share_their_calls_and_keep_their_results(monkeypatch):
    problem = lines.problem(lines.table(5), {"law": "normal", "sd": 0.3}, **PRIORS)
    one_by_one = pj.fit(problem, "posterior", each="unit")
    batches, together = [], Executable._together

    def counted(form, calls, width):
        batches.append(len(calls))
        return together(form, calls, width)

    monkeypatch.setattr(Executable, "_together", counted)
    monkeypatch.setattr(each, "batcher_size", lambda: 4)
    in_lockstep = pj.fit(problem, "posterior", each="unit")
    # The first group goes alone, and the other four drift apart as their searches differ.
    assert max(batches) == 4
    assert batches.count(1) < sum(batches) / 2
    # A batched program rounds differently, which can lead a sampler to other, equally good draws.
    assert_same(in_lockstep.estimates, one_by_one.estimates, 0.03)
    fewer = lines.problem(lines.table(5)[16:], {"law": "normal", "sd": 0.3}, **PRIORS)
    assert_same(pj.fit(fewer, "posterior", each="unit").estimates, in_lockstep.estimates[4:], 0)


def test_groups_of_any_size_keep_the_levels_that_they_have():
    rows = lines.table(7)
    units = pd.DataFrame(
        {"unit": rows["unit"].unique(), "Site": [*"aaabbcd"], "kind": [*"xxyxxyy"]}
    )
    fit = pj.fit(lines.problem(rows, units=units, level={"per": "kind"}), each="site")
    assert fit.status["observations"].tolist() == [24, 16, 8, 8]
    assert not any("Site" in note for note in fit.summary["notes"])
    for site, members in units.groupby("Site"):
        own = rows.merge(members)
        design = pd.get_dummies(own["kind"], dtype=float).assign(slope=own["time"])
        expected, found = np.linalg.lstsq(design, own["y"])[0], of(fit, site)[:-1]
        assert list(found.index) == [*(f"level[{kind}]" for kind in design.columns[:-1]), "slope"]
        np.testing.assert_allclose(found["estimate"], expected, atol=1e-4)


def test_a_saved_fit_gives_each_unit_its_own_values(tmp_path):
    problem = lines.problem(lines.table(40))
    fit = pj.fit(problem, each="unit")
    fit.save(tmp_path)
    problem = pj.Problem(lines.Line(), lines.table(40), parameters={"slope": {}})  # no `level`
    last = (
        pj.simulate(problem, runs=1, start_from=tmp_path).predictions.groupby("unit")["mean"].last()
    )
    wide = fit.estimates.pivot(index="unit", columns="parameter", values="estimate")
    np.testing.assert_allclose(last, wide["level"] + 8 * wide["slope"])


@pytest.mark.slow
def test_each_plot_updates_its_own_posterior_or_starts_afresh():
    def posterior(rows, start=None, **given):
        problem = lines.problem(rows, {"law": "normal", "sd": 0.3}, **PRIORS)
        return pj.fit(problem, "posterior", start_from=start, **given)

    rows = lines.table(3)
    first = posterior(rows[rows["time"] <= 5], each="unit")
    second = posterior(rows[(rows["time"] <= 5) | (rows["unit"] == "p0001")], first)
    assert (second.status["status"] == "ok").all()
    assert_same(posterior(rows, second).estimates, posterior(rows, each="unit").estimates, 0.04)

    pooled, new = posterior(lines.table(1, seed=5).assign(unit="old")), rows[rows["time"] == 1]
    alone = posterior(new[new["unit"] == "p0002"], pooled)
    assert_same(of(posterior(new, pooled, each="unit"), "p0002"), alone.estimates, 1e-6)

    unlisted = pj.Problem(
        lines.Line(),
        rows,
        parameters={"slope": PRIORS["slope"]},
        errors={"y": {"law": "normal", "sd": 0.3}},
    )
    assert_same(
        pj.fit(unlisted, "posterior", start_from=first).estimates,
        posterior(rows, first).estimates,
        0.04,
    )


def test_levels_of_other_columns_are_not_confused():
    rows = lines.table(4)
    units = pd.DataFrame(
        {"unit": rows["unit"].unique(), "site": [1, 1, 2, 2], "block": [1, 2, 1, 2]}
    )
    problem = lines.problem(rows, units=units, level={"per": "block"})
    fit = pj.fit(problem, each="site")
    assert list(of(fit, "1").index[:2]) == list(of(fit, "2").index[:2]) == ["level[1]", "level[2]"]
    with pytest.raises(pj.InputError, match="for each site, which cannot start one for each block"):
        pj.fit(problem, each="block", start_from=fit)


@pytest.mark.slow
def test_plots_that_a_line_passes_through_exactly_are_named():
    rows = lines.table(40)
    rows.loc[rows["unit"] == "p0001", "y"] = 0
    rows = rows[(rows["unit"] != "p0002") | (rows["time"] == 3)]
    status = pj.fit(lines.problem(rows), each="unit", profile=True).status
    assert status["status"][:4].tolist() == ["ok", "collapsed", "not converged", "ok"]
    assert "passes exactly" in status["warning"][2]


def test_other_plots_of_the_same_number_compile_nothing(compilations):
    pj.fit(lines.problem(lines.table(40)), each="unit")
    compilations.clear()
    pj.fit(lines.problem(lines.table(50, seed=1)), each="unit", seed=3)
    assert compilations == []


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("sitte", "did you mean 'site'"),
        ("time", "one value for each unit"),
        ("gap", "'p0001' has no gap"),
    ],
)
def test_a_bad_column_is_refused(column, message):
    units = pd.DataFrame({"unit": ["p0000", "p0001"], "site": "a", "gap": ["x", None]})
    with pytest.raises(pj.InputError, match=message):
        pj.fit(lines.problem(lines.table(2), units=units), each=column)


def test_a_fault_of_the_config_is_raised_and_not_made_a_status():
    with pytest.raises(pj.InputError, match="needs a prior"):
        pj.fit(lines.problem(lines.table(3)), "posterior", each="unit")


@given(st.lists(st.integers(0, 5)), st.lists(st.integers(0, 5)))
def test_lists_give_each_owners_positions(owners, asked):
    lists = IndexLists(np.array(owners, int), 6)
    expected = [place for one in asked for place, owner in enumerate(owners) if owner == one]
    assert lists.of(np.array(asked, int)).tolist() == expected
    assert lists.ranks.tolist() == [owners[:place].count(o) for place, o in enumerate(owners)]


@pytest.mark.slow
@pytest.mark.parametrize("error", [{"sd": plots.ERROR_SD}, {}])
def test_the_intervals_of_a_thousand_plots_cover(error):
    trial = plots.simulated("grass", 1000, seed=5)
    covered = trial.coverage(pj.fit(trial.problem(error), each="unit").estimates)
    assert covered.between(0.92, 0.98).all(), covered


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"method": "icpf", "bootstrap": 0}, {"method": "mle"}])
def test_stochastic_methods_give_each_plot_what_it_gets_alone(options, monkeypatch):
    folder = examples()["grass"]

    def problem(**data):
        return pj.Problem(
            f"{folder}/grass.py:Grass",
            *(folder / name for name in ("observations.csv", "weather.csv")),
            start="2021-04-01",
            parameters={"rate": {"bounds": [0.02, 0.3]}, "ceiling": {"bounds": [200, 1500]}}
            | {"growth_sd": {"start": 0.1}},
            errors={"biomass": {"law": "lognormal", "sd": 0.08}},
            **data,
        )

    *others, last = problem().unit_names
    alone = pj.fit(problem(exclude=others), **options)
    monkeypatch.setattr(each, "batcher_size", lambda: 2 if options["method"] == "icpf" else 1)
    together = pj.fit(problem(exclude=others[:3]), each="unit", **options)
    np.testing.assert_allclose(of(together, last), alone.estimates[NUMBERS], rtol=1e-6)
    own = together.predictions[together.predictions["unit"] == last]
    np.testing.assert_allclose(own["upper"], alone.predictions["upper"], rtol=1e-6)
