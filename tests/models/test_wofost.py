"""WOFOST as a whole: against PCSE's runs, and against what must hold for any crop."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import plantjax as pj
from benchmarks.wofost_cases import CEREAL, LATITUDE, SOIL, START, ReferenceRun, cereal, weather

RUNS = [
    *(f"runs/test_potentialproduction_wofost72_{number}" for number in (13, 20, 21, 30, 43)),
    *(f"runs/test_waterlimitedproduction_wofost72_{n:02}" for n in (4, 6, 11, 18, 29, 33)),
    *(f"runs_extra/extra_{name}" for name in ("emergence", "forced", "irrigated", "ponded")),
    "runs_extra/extra_runoff",
]


@jax.jit
def _trajectories(dataset):
    return jax.vmap(lambda unit: dataset.ssm(unit).trajectory())(jnp.arange(dataset.units))


def trajectories(problem):
    return jax.device_get(_trajectories(problem.inference.dataset))


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_the_exact_mode_gives_pcses_numbers_on_every_day(reference_data, name):
    run = ReferenceRun.read(reference_data / "wofost" / f"{name}.yaml")
    ours, theirs = trajectories(run.problem(exact=True)), run.results
    for output, tolerance in run.content["Precision"].items():
        known = theirs[output].dropna()
        np.testing.assert_allclose(
            ours[output][0, known.index], known, 0, tolerance, err_msg=output
        )
    # PCSE dates an event on the first morning that has its stage.
    for event, stage in {"emergence": 0, "anthesis": 1, "maturity": 2}.items():
        for day in theirs.index[theirs["DVS"] >= stage][:1]:
            assert ours[event][0, -1] == pytest.approx(day + 0.5), event


@pytest.mark.slow
@pytest.mark.parametrize("start_at", ["sowing", "emergence"])
def test_the_continuous_mode_has_the_exact_modes_dates_on_average(start_at):
    starts = np.arange(30)
    shared = {
        "units": pd.DataFrame({"unit": starts}),
        "management": pd.DataFrame({"unit": starts, "time": starts, "crop_start": 1}),
        "days": 200,
        "water_limited": False,
    }
    exact, continuous = (
        trajectories(cereal(settings={"start_at": start_at, "exact": mode}, **shared))
        for mode in (True, False)
    )
    for event in ("emergence", "anthesis", "maturity"):
        assert np.mean(continuous[event][:, -1] - exact[event][:, -1]) == pytest.approx(0, abs=0.4)
    if start_at == "emergence":
        np.testing.assert_allclose(np.sort(continuous["emergence"][:, -1]), starts + 0.5)


@pytest.mark.slow
def test_in_the_exact_mode_the_root_zone_is_10_cm_deep_again_after_the_harvest():
    harvest = pd.DataFrame({"time": [100], "harvest": [1]})
    run = trajectories(cereal(settings={"exact": True}, management=harvest))
    depth = run["W"][0] / run["SM"][0]
    assert depth[100] == pytest.approx(110)
    np.testing.assert_allclose(depth[101:160], 10)


@pytest.mark.slow
def test_a_factor_on_the_leaves_share_leaves_the_roots_theirs():
    plain, scaled = (
        trajectories(cereal(None, {"FLTB": {"factor": factor}}, water_limited=False))
        for factor in (1, 0.4)
    )
    assert scaled["TWRT"][0, 0] == pytest.approx(0.45 * 90)
    assert scaled["TAGP"][0, 0] == pytest.approx(0.55 * 90)
    for run in (plain, scaled):
        roots, shoot = (np.diff(run[name][0, :100]) for name in ("TWRT", "TAGP"))
        share = np.interp(run["DVS"][0, 30], CEREAL["FRTB"]["x"], CEREAL["FRTB"]["y"])
        assert roots[30] / (roots + shoot)[30] == pytest.approx(share, abs=0.01)


@pytest.mark.slow
def test_the_continuous_mode_ends_near_pcse_for_a_winter_crop(reference_data):
    run = ReferenceRun.read(reference_data / "wofost" / f"{RUNS[8]}.yaml")
    theirs = run.results["TAGP"].dropna()
    ours = trajectories(run.problem(exact=False))["TAGP"][0, theirs.index[-1]]
    assert ours == pytest.approx(theirs.iloc[-1], rel=0.03)


@pytest.fixture(scope="module")
def managed():
    management = pd.DataFrame(
        [
            ("early", 100, 0, 1, 0),
            ("late", 150, 0, 1, 0),
            ("sown later", 20, 0, 0, 1),
            ("irrigated", 80, 30, 0, 0),
        ],
        columns=["unit", "time", "irrigation", "harvest", "crop_start"],
    )
    units = pd.DataFrame({"unit": ["plain", *management["unit"]]})
    problem = cereal(None, {"KSUB": 0, "WAV": 6}, units=units, management=management)
    found = trajectories(problem)
    return {
        unit: {name: table[place, :160] for name, table in found.items()}
        for place, unit in enumerate(problem.unit_names)
    }


@pytest.mark.slow
def test_the_crop_holds_still_from_maturity_or_from_its_harvest_date(managed):
    plain, early, late = (managed[unit] for unit in ("plain", "early", "late"))
    mature = int(np.ceil(plain["maturity"][-1]))
    assert 100 < mature < 140
    for output in ("TAGP", "TWSO", "LAI"):
        np.testing.assert_allclose(plain[output][mature:], plain[output][mature])
        np.testing.assert_allclose(early[output][100:], plain[output][100])
        np.testing.assert_allclose(late[output][150:], late[output][150])
    assert late["LAI"][150] < 0.5 * plain["LAI"][150]
    assert not plain["TRA"][mature + 1 :].any()


@pytest.mark.slow
def test_a_crop_waits_for_its_start_while_the_soil_does_not(managed):
    later = managed["sown later"]
    assert (later["DVS"][:21] == -0.1).all()
    assert later["DVS"][21] > -0.1
    assert np.ptp(later["SM"][:21]) > 0.01


@pytest.mark.slow
def test_water_is_conserved(managed):
    irrigated, rain = managed["irrigated"], weather()["rain"].to_numpy()[:159] / 10
    supply = rain + 3.0 * (np.arange(159) == 80)
    use = (irrigated["TRA"] + irrigated["EVS"])[1:]
    np.testing.assert_allclose(np.diff(irrigated["WWLOW"]), supply - use, atol=1e-10)
    assert irrigated["TWSO"][-1] > managed["plain"]["TWSO"][-1]


@pytest.mark.slow
def test_yield_is_continuous_and_its_gradient_follows_the_trend():
    tables = {name: {"factor": {}} for name in ("AMAXTB", "SLATB")}
    free = {name: {} for name in ("TSUM1", "TSUM2", "SPAN")} | tables
    harvest = pd.DataFrame({"time": [159], "TWSO": [1.0]})
    dataset = cereal(harvest, free, errors={"TWSO": {"law": "normal", "sd": 1}}).inference.dataset

    @jax.jit
    @jax.vmap
    @jax.value_and_grad
    def grain(factors):
        values = dataset.ssm(0).values
        changes = {name: values[name] * factor for name, factor in factors.items()}
        return dataset.ssm(0, changes).trajectory()["TWSO"][159]

    line, names = np.linspace(0.98, 1.02, 401), dataset.structure.static_model.parameters
    for name in ("TSUM1", "TSUM2", "SPAN", "AMAXTB.factor", "SLATB.factor"):
        values, slopes = grain(dict.fromkeys(names, np.ones(401)) | {name: line})
        assert np.isfinite(list(slopes.values())).all()
        own = np.asarray(slopes[name])
        assert own[200] == pytest.approx(np.polyfit(line, values, 1)[0], rel=0.2)
        # A jump would be a rise that the gradients do not account for.
        rise = np.cumsum((own[1:] + own[:-1]) / 2 * np.diff(line))
        np.testing.assert_allclose(values[1:] - values[0], rise, atol=0.01 * np.ptp(values))


@pytest.mark.slow
def test_leaves_that_a_filter_has_changed_die_in_proportion_and_no_mass_is_lost():
    unshaded = {"KDIFTB": {"y": [0.3, 0.3]}, "TSUM2": 3000}
    ssm = cereal(None, unshaded, water_limited=False).inference.dataset.ssm(0)

    @jax.jit
    def from_day_85(ssm, factor):
        def advance(state, time):
            change = jnp.where(time == 85, factor, 1)
            state = state | {"WLV": change * state["WLV"], "SLA": state["SLA"] / change**0.5}
            return ssm.step(state, time), ssm.outputs(state)

        return jax.lax.scan(advance, ssm.initial(), ssm.clock)[1]

    plain, changed = from_day_85(ssm, 1.0), from_day_85(ssm, 0.6)
    assert plain["DVS"][83] > 1  # so that no more leaves grow
    np.testing.assert_allclose(changed["TWLV"][85:], changed["TWLV"][85])
    np.testing.assert_allclose(changed["WLV"][85:], 0.6 * plain["WLV"][85:], atol=1e-9)
    assert changed["WLV"][-1] == 0


def problem_without(*names, water_limited=True, **changes):
    values = {name: own for name, own in (CEREAL | SOIL | changes).items() if name not in names}
    return pj.Problem(
        "wofost",
        weather=weather(),
        latitude=LATITUDE,
        elevation=0,
        start=START,
        parameters=values,
        settings={"water_limited": water_limited},
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("missing", "changes", "message"),
    [
        ((), {"IDSL": 1, "DLC": 8}, "DLO"),
        ((), {"IDSL": 2, "DLC": 8, "DLO": 16}, "VERN"),
        (("RDMSOL",), {}, "RDMSOL"),
        ((), {"IOX": 1}, "CRAIRC"),
        ((), {"IDSL": 0.5}, "IDSL is a switch"),
        ((), {"SMW": 0.3}, "SMW < SMFCF"),
        ((), {"FLTB": {"x": [0], "y": [0.1]}}, r"FLTB \+ FSTB \+ FOTB must be 1"),
    ],
)
def test_a_value_that_the_crop_needs_is_asked_for(missing, changes, message):
    with pytest.raises(pj.InputError, match=message):
        problem_without(*missing, **changes)


def test_potential_production_needs_no_soil():
    outputs = problem_without(*SOIL, water_limited=False).inference.dataset.structure.outputs
    assert "SM" not in [output.name for output in outputs]


def test_potential_production_takes_a_site_file(tmp_path):
    (site := tmp_path / "site.yaml").write_text("WAV: 10\nSMLIM: 0.3\n", "utf-8")
    notes = cereal(water_limited=False, parameter_files=[site]).notes
    assert "In the parameter files, but not in this model: WAV, SMLIM." in notes


def test_a_first_stage_after_maturity_is_refused():
    with pytest.raises(pj.InputError, match=r"DVSI \(2.5\)"):
        cereal(None, {"DVSI": 2.5}, settings={"start_at": "emergence"})


def test_an_unknown_setting_is_refused():
    with pytest.raises(pj.InputError, match="start_at"):
        pj.models.Wofost(start_at="planting")
