"""PCSE's calendars as management, with the start, the settings and the variety that they give."""

import datetime
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import plantjax as pj
from benchmarks.wofost_cases import ReferenceRun

CALENDAR = """\
Version: 1.0
AgroManagement:
- 2021-03-01:
    CropCalendar:
        crop_name: 'barley'
        variety_name: 'Late'
        crop_start_date: 2021-03-11
        crop_start_type: 'emergence'
        crop_end_date: 2021-06-09
        crop_end_type: 'harvest'
        max_duration: 200
    TimedEvents:
    -   event_signal: irrigate
        name: Irrigation
        comment: in cm
        events_table:
        - 2021-03-21: {amount: 2.5, efficiency: 0.8}
        - 2021-04-10: {amount: 1, efficiency: 1}
    StateEvents:
"""
VARIETIES = """\
CropParameters:
    Varieties:
        Early: {RATE: [2, per day, kg]}
        Late: {RATE: [3, per day, kg]}
"""
WEATHER = pd.DataFrame({"date": pd.date_range("2021-01-01", "2022-12-31"), "rain": 1.0})


class Crop(pj.Model):
    rate: float = 1.0
    start_at: str = pj.setting("sowing")
    end_at: str = pj.setting("")
    reads: tuple[str, ...] = pj.setting(("rain", "irrigation", "crop_start", "harvest_to_come"))

    def initial(self, draw):
        return {"mass": 0.0}

    def step(self, state, weather, draw):
        return {"mass": state["mass"] + self.rate * sum(weather[name] for name in self.reads)}

    def outputs(self, state):
        return state


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(old="", new="", name="barley.agro"):
    assert old in CALENDAR
    Path(name).write_text(CALENDAR.replace(old, new), "utf-8")
    return name


def problem_of(old="", new="", model=None, **keywords):
    return pj.Problem(model or Crop(), None, WEATHER, management=written(old, new), **keywords)


def days_with(problem, column, unit=0):
    seasons = problem._spec.seasons
    values = seasons.weathers[seasons.weather_row[unit]][column][: seasons.steps[unit]]
    return {int(day): values[day] for day in np.flatnonzero(values)}


def test_a_calendar_gives_the_start_the_amounts_and_the_settings():
    problem = problem_of()
    assert str(problem.start_dates[0]) == "2021-03-01"
    assert days_with(problem, "crop_start") == {10: 1}
    assert days_with(problem, "irrigation") == {20: 20, 40: 10}
    assert list(days_with(problem, "harvest_to_come")) == list(range(100))
    assert problem._spec.seasons.steps.tolist() == [100]
    assert (problem.model.start_at, problem.model.end_at) == ("emergence", "harvest")


@pytest.mark.parametrize(
    ("old", "new", "last", "end_at"),
    [
        ("'harvest'", "maturity", 210, "earliest"),
        ("'harvest'", "earliest", 100, "earliest"),
        ("max_duration: 200", "max_duration: 50", 60, "harvest"),
        ("    StateEvents:\n", "- 2021-05-01:\n", 61, "harvest"),
        ("    StateEvents:\n", "- 2021-12-01: null\n", 100, "harvest"),
        ("Version: 1.0\nAgroManagement:\n", "", 100, "harvest"),
    ],
)
def test_the_crop_ends_when_pcse_ends_it(old, new, last, end_at):
    problem = problem_of(old, new, end=400)
    assert len(days_with(problem, "harvest_to_come")) == last
    assert problem.model.end_at == end_at


def test_a_harvest_after_the_units_end_is_still_to_come():
    assert len(days_with(problem_of(end=30), "harvest_to_come")) == 30


def test_a_model_that_cannot_wait_for_the_crop_starts_with_it():
    problem = problem_of(model=Crop(reads=("rain", "irrigation")))
    assert str(problem.start_dates[0]) == "2021-03-11"
    assert days_with(problem, "irrigation") == {10: 20, 30: 10}
    with pytest.raises(pj.InputError, match="the crop starts on 2021-03-11, but unit '1'"):
        problem_of(model=Crop(reads=("rain",)), start="2021-03-01")


def test_the_variety_is_the_calendars_unless_the_config_names_one():
    Path("barley.yaml").write_text(VARIETIES, "utf-8")
    for file, rate in {"barley.yaml": 3, "barley.yaml:Early": 2}.items():
        assert problem_of(parameter_files=[file]).parameters["value"].tolist() == [rate]
    with pytest.raises(pj.InputError, match="there is no variety 'Other'"):
        problem_of("Late", "Other", parameter_files=["barley.yaml"])


def test_a_file_about_another_crop_is_refused_unless_the_config_names_its_variety():
    def problem(subject, variety=""):
        Path("crop.yaml").write_text(f"Metadata: {{Subject: {subject}}}\n{VARIETIES}", "utf-8")
        return problem_of(parameter_files=[f"crop.yaml{variety}"])

    assert problem("Spring Barley").parameters["value"].tolist() == [3]
    assert problem("potato", ":Early").parameters["value"].tolist() == [2]
    with pytest.raises(pj.InputError, match=r"crop_name is barley, but crop.yaml is .*potato"):
        problem("potato")


def test_a_harvest_on_the_last_day_is_in_the_totals():
    seasons = problem_of()._spec.seasons
    totals = seasons.management.totals(seasons.steps).set_index("input")["total"]
    assert totals.to_dict() == {"irrigation": 30, "crop_start": 1, "harvest": 1}


@pytest.mark.slow
def test_a_forecast_runs_to_the_calendars_harvest():
    found = pj.forecast(problem_of(), as_of="2021-04-01", weathers=WEATHER).forecast
    assert found["date"].tolist() == [pd.Timestamp("2021-06-09")]


def test_each_unit_may_have_its_own_calendar():
    def problem(old, new, **keywords):
        files = [written(), written(old, new, "other.agro")]
        units = pd.DataFrame({"unit": ["a", "b"], "management": files})
        return pj.Problem(Crop(), None, WEATHER, units=units, **keywords)

    years = problem("2021", "2022")
    assert years.start_dates.tolist() == [datetime.date(2021, 3, 1), datetime.date(2022, 3, 1)]
    assert days_with(years, "irrigation", 1) == {20: 20, 40: 10}
    with pytest.raises(pj.InputError, match=r"other.agro, line 8: crop_start_type differs"):
        problem("emergence", "sowing")
    assert problem("emergence", "sowing", exclude=["a"]).model.start_at == "sowing"
    Path("barley.yaml").write_text(VARIETIES, "utf-8")
    with pytest.raises(pj.InputError, match="several varieties"):
        problem("Late", "Early", parameter_files=["barley.yaml"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("StateEvents:", "StateEvents: [{event_signal: irrigate}]", "line 19: StateEvents are"),
        ("irrigate", "apply_n", "line 13: event_signal is 'apply_n'"),
        ("    StateEvents:", "- 2022-03-01: {CropCalendar: {crop_name: rye}}", "rotations"),
        ("TimedEvents", "TimedEvent", "did you mean 'TimedEvents'"),
        (", efficiency: 0.8", "", "line 17: an irrigation has no efficiency"),
        ("efficiency: 0.8", "efficiency: 80", "between 0 and 1"),
        ("2021-04-10", "2021-03-21", "the second on 2021-03-21"),
        ("2021-04-10", "2020-04-10", "before its campaign"),
        ("2021-03-11", "11/03/2021", "line 7: crop_start_date has '11/03/2021'"),
        ("2021-06-09", "", "has no crop_end_date"),
        ("2021-06-09", "2020-06-09", "not after the crop's start"),
        ("'harvest'", "ripe", "one of maturity, earliest, harvest"),
        ("'emergence'", "planting", "one of sowing, emergence"),
        ("crop_name", "max_duration", "has max_duration twice"),
        ("events_table", "event_table", "has no events_table"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(old, new, message):
    with pytest.raises(pj.InputError, match=f"barley.agro.*{message}"):
        problem_of(old, new)


def test_a_calendar_is_no_table_of_units():
    with pytest.raises(pj.InputError, match="as `management`"):
        pj.Problem(Crop(), None, WEATHER, units=written())


def trajectory(problem):
    return jax.jit(lambda dataset: dataset.ssm(0).trajectory())(problem.inference.dataset)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "runs/test_potentialproduction_wofost72_43",
        "runs/test_waterlimitedproduction_wofost72_18",
        "runs_extra/extra_irrigated",
    ],
)
def test_a_reference_run_from_its_own_calendar_gives_pcses_numbers(reference_data, name):
    file = reference_data / "wofost" / f"{name}.yaml"
    run = ReferenceRun.read(file)
    problem = pj.Problem(
        pj.models.Wofost(water_limited=run.water_limited, exact=True),
        weather=run._weather(),
        management=file,
        parameter_files=[str(file)],
        latitude=run.content["WeatherVariables"][0]["LAT"],
    )
    ours = trajectory(problem)
    for output in run.content["Precision"].keys() - {"TRA", "EVS"}:
        theirs = run.results[output].dropna()
        tolerance = run.content["Precision"][output]
        np.testing.assert_allclose(np.array(ours[output])[theirs.index], theirs, 0, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("variety", "tubers"), [("Fontane", 17276.7), ("Potato_701", 12740.7)])
def test_the_potato_trials_own_files_give_pcses_yield(reference_data, variety, tubers):
    """The yields are those of PCSE 6.0.13 with the same files."""
    folder = reference_data / "wofost"
    problem = pj.Problem(
        pj.models.Wofost(exact=True),
        weather=folder / "potato_nl/Weatherfile_lelystad.xlsx",
        management=folder / "potato_nl/AGMT_C2_2020.agro",
        parameter_files=[f"{folder}/crops/potato.yaml:{variety}"],
    )
    last = problem._spec.seasons.steps[0]
    assert trajectory(problem)["TWSO"][last] == pytest.approx(tubers, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("crop", "weather", "year", "longest", "harvested"),
    [
        ("potato.yaml", "pcse/nl1.xlsx", 2005, 300, 18812.1),
        ("potato.yaml", "pcse/nl1.csv", 2005, 300, 18812.1),
        ("SUG0601.CAB", "cabo/NL1.987", 1987, 220, 12352.1),
    ],
)
def test_a_pcse_users_files_give_pcses_yield(
    reference_data, crop, weather, year, longest, harvested
):
    """The yields are those of PCSE 6.0.13, whose evaporation from raw weather differs a little."""
    Path("site.yaml").write_text("WAV: 10\nSMLIM: 0.3\nIFUNRN: 0\nNOTINF: 0\nSSI: 0\n", "utf-8")
    Path("field.agro").write_text(
        f"""\
- {year}-03-01:
    CropCalendar: {{variety_name: Fontane, crop_start_date: {year}-04-20, crop_start_type: sowing,
        crop_end_type: maturity, max_duration: {longest}}}
    TimedEvents:
    - event_signal: irrigate
      events_table: [{year}-07-01: {{amount: 3, efficiency: 0.7}}]
""",
        "utf-8",
    )
    files = [f"{reference_data}/wofost/{name}" for name in (f"crops/{crop}", "soils/ec3.soil")]
    problem = pj.Problem(
        pj.models.Wofost(water_limited=True, exact=True),
        weather=reference_data / "formats" / weather,
        management="field.agro",
        parameter_files=[*files, "site.yaml"],
    )
    last = problem._spec.seasons.steps[0]
    assert trajectory(problem)["TWSO"][last] == pytest.approx(harvested, rel=0.002)
