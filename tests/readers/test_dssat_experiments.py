"""A DSSAT experiment read whole: management, soil, stages and harvest, alone or with others."""

import contextlib
import datetime
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import plantjax as pj
from benchmarks import wofost_cases
from plantjax.readers.formats import read_table

EXPERIMENT = """\
*EXP.DETAILS: MADE0401WH made up

*TREATMENTS                        -------------FACTOR LEVELS------------
@N R O C TNAME.................... CU FL SA IC MP MI MF MR MC MT ME MH SM
 1 1 0 0 irrigated                  1  1  0  1  1  1  1  0  0  0  0  0  1
 2 1 0 0 rainfed                    2  1  0  0  1  0  0  0  0  0  0  0  1

*CULTIVARS
@C CR INGENO CNAME
 1 WH XX0001 Early Red
 2 WH XX0002 Late Red

*FIELDS
@L ID_FIELD WSTA....  FLSA SLTX  SLDP  ID_SOIL    FLNAME
 1 MADE0001 MADE       -99 SALO   180  MADE040001 by the road

*INITIAL CONDITIONS
@C   PCR ICDAT
 1    WH 04290
@C  ICBL  SH2O  SNH4  SNO3
 1    10   .05     1     1
 1    50   .25     1     3
 1   200    .5     0     1

*PLANTING DETAILS
@P PDATE EDATE  PPOP  PPOE  PLME  PLDS  PLRS  PLRD  PLDP
 1 04300   -99   200   180     S     R    15     0     4

*IRRIGATION AND WATER MANAGEMENT
@I  EFIR IRNAME
 1   .75 -99
@I IDATE  IROP IRVAL
 1 04310 IR001    20
 1 04310 IR004     4
 1 04320 IR009   150
 1 05010 IR005    40

*FERTILIZERS (INORGANIC)
@F FDATE  FMCD  FACD  FDEP  FAMN  FAMP  FAMK  FAMC  FAMO  FOCD FERNAME
 1 04280 FE005 AP002    15     7     0     0     0     0   -99 -99
 1 04295 FE005 AP002    15    30    12   -99     0     0   -99 -99
 1 05060 FE005 AP002    15    90     0    25     0     0   -99 -99

*HARVEST DETAILS
@H HDATE  HSTG
 1 05200 GS000

*SIMULATION CONTROLS
@N GENERAL     NYERS NREPS START SDATE
 1 GE              1     1     S 04290
@N OPTIONS     WATER NITRO
 1 OP              Y     Y
@N MANAGEMENT  PLANT IRRIG FERTI RESID HARVS
 1 MA              R     R     R     N     R
"""
SERIES = """\
*EXP. DATA (T): made up
@TRNO   DATE  GWAD  CWAD  LAID
     1 05150  1000  7000   3.0
     1 05185  4950   -99   0.1
     2 05150   900  6000   2.0
     2 05170  2000  8000   -99
"""
SUMMARY = """\
*EXP. DATA (A): made up
@TRNO   TNAM  HWAM  CWAM  LAIX  ADAT  MDAT  EDAT
     1   I0I  5000 11000   4.0   140   180   310
     2   000  2001  9000   3.0 05135 05175   -99
"""
SOIL = """\
*SOILS: made up

*MADE040001  SCS         L       100 made up
@SITE        COUNTRY          LAT     LONG SCS FAMILY
 here        nowhere          -99      -99 unknown
@ SCOM  SALB  SLU1  SLDR  SLRO
    BN  0.13   6.0  0.40  76.0
@  SLB  SLMH  SLLL  SDUL  SSAT  SRGF  SSKS  SBDM  SLOC
    20    A1 0.100 0.300 0.400 1.000  2.00  1.20   -99
    60   Btg 0.150 0.300 0.400 0.500  1.00  1.50  0.50
   100     C 0.200 0.300 0.350 0.000  0.50  1.50  0.10
"""
PAIRED = {
    "grain": {"from": "GWAD", "at_harvest": "HWAM"},
    "biomass": {"from": "CWAD", "at_harvest": "CWAM"},
}
INPUTS = ("irrigation", "nitrogen", "phosphorus", "potassium")


class Crop(pj.Model):
    inputs: tuple = pj.setting(())
    size: float = pj.parameter(1.0)
    output_units: ClassVar = {"grain": "g/m²", "biomass": "g/m²"}

    def initial(self, draw):
        return {"mass": 0.0}

    def step(self, state, weather, draw):
        return {"mass": state["mass"] + sum(weather[name] for name in ("tmax", *self.inputs))}

    def outputs(self, state):
        return dict.fromkeys(["grain", "biomass", "lai"], self.size * state["mass"])


class StagedCrop(Crop):
    def events(self, state):
        return {"anthesis": state["mass"] - 1000, "maturity": state["mass"] - 2000}


def weather(year):
    days = range(1, 367 if year == 2004 else 366)
    rows = (f"{year % 100:02}{day:03}  10.0  20.0  10.0   2.0\n" for day in days)
    return "*WEATHER DATA : made up\n@DATE  SRAD  TMAX  TMIN  RAIN\n" + "".join(rows)


@pytest.fixture
def write(tmp_path):
    """Write an experiment's files, with one text replaced in all of them. None is no file."""

    def write(old="", new="", name="Wheat/MADE0401.WH", **texts):
        texts = {"X": EXPERIMENT, "T": SERIES, "A": SUMMARY, "soil": SOIL} | texts
        files = {"Soil/MA.SOL": texts.pop("soil")} | {name + k: text for k, text in texts.items()}
        files |= {"Weather/MADE0401.WTH": weather(2004), "Weather/MADE0501.WTH": weather(2005)}
        assert not old or any(old in text for text in files.values() if text)
        for file, text in files.items():
            if text is not None:
                (tmp_path / file).parent.mkdir(exist_ok=True)
                (tmp_path / file).write_text(text.replace(old, new), "utf-8")
        return tmp_path / f"{name}X"

    return write


def amounts(problem, name, unit="1"):
    """The amounts that the model is given, by step."""
    seasons = problem._spec.seasons
    daily = seasons.weathers[seasons.weather_row[problem.unit_names.index(unit)]][name]
    return {int(step): daily[step] for step in np.flatnonzero(daily)}


def observed(problem, output):
    rows = problem.observations.query("output == @output")
    return sorted(zip(rows["unit"], rows["date"].dt.strftime("%y%j"), rows["value"].round(6)))  # noqa: B905


def stage_days(problem, event):
    """Whole days after planting."""
    return np.floor(problem.observations.query("output == @event")["value"]).tolist()


def numbers(problem, name):
    return [float(cell) for cell in problem.covariates[name]]


def test_the_model_is_given_each_treatments_irrigation_and_fertiliser(write):
    problem = pj.Problem(Crop(inputs=INPUTS), units=write())
    assert amounts(problem, "irrigation") == {10: 18, 76: 30}
    assert amounts(problem, "nitrogen") == {0: 30, 126: 90}
    assert amounts(problem, "phosphorus") == {0: 12}
    assert amounts(problem, "potassium") == {126: 25}
    assert not any(amounts(problem, name, "2") for name in INPUTS)
    notes = " ".join(problem.notes)
    assert "bunds were left out (units 1)" in notes
    assert "before the initial conditions were left out (units 1)" in notes
    assert "before the start are given on the first day (units 1)" in notes


def test_an_amount_on_dssats_first_day_counts_whatever_the_initial_date(write):
    problem = pj.Problem(Crop(inputs=INPUTS), units=write("S 04290", "S 04280"))
    assert amounts(problem, "nitrogen") == {0: 37, 126: 90}


def test_a_run_from_the_initial_conditions_has_every_amount_on_its_own_day(write):
    columns = {"start": "initial_date"}
    model = Crop(inputs=("nitrogen",))
    problem = pj.Problem(model, units=write(), columns=columns, exclude=["2"])
    assert amounts(problem, "nitrogen") == {5: 30, 136: 90}


def test_the_switches_choose_days_after_planting_or_nothing(write):
    text = EXPERIMENT.replace("04310", "   10").replace("05010", "   -3")
    path = write("R     R     R", "R     D     N", X=text)
    problem = pj.Problem(Crop(inputs=INPUTS), units=path)
    assert amounts(problem, "irrigation") == {0: 30, 10: 18}
    assert amounts(problem, "nitrogen") == {}
    assert any("FERTI N switches off" in note for note in problem.notes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "R     R     R",
            "R     A     R",
            r"row 5: treatment 1 has automatic irrigation \(IRRIG A",
        ),
        ("R     R     R", "R     R     F", "row 5: treatment 1 has automatic nitrogen"),
        ("Y     Y", "N     Y", "treatment 2 has WATER N and reports no irrigation"),
        ("IR005    40", "IR011    40", "row 36: IR011 gives a depth of flooding"),
        ("IR005    40", "IR077    40", "row 36: IROP 'IR077' is not one of"),
        ("IR005    40", "IR005   -40", "row 36: IRVAL is -40, but an amount cannot be negative"),
        ("IR005    40", "IR005    4O", "row 36: IRVAL '4O' is not a number"),
        ("05010 IR", "05400 IR", "row 36: IDATE '05400' is not a year and a day"),
        ("    15    90     0    25     0     0   -99 -99", " 15 90", "row 42: the values do not"),
        ("  .75", "   75", "row 31: EFIR is 75"),
        ("1  1  1  1  0", "1  1  4  1  0", "treatment 1 has MI 4, but"),
    ],
)
def test_amounts_that_are_not_known_are_refused_only_if_the_model_reads_them(
    write, old, new, message
):
    path = write(old, new)
    assert pj.Problem(Crop(), units=path).unit_names == ["1", "2"]
    with pytest.raises(pj.InputError, match=message):
        pj.Problem(Crop(inputs=INPUTS), units=path)


def test_a_table_of_management_stands_in_for_automatic_irrigation(write):
    path = write("R     R     R", "R     A     R")
    plan = pd.DataFrame({"unit": ["1", "2"], "date": "2004-10-28", "irrigation": [9, 0]})
    problem = pj.Problem(Crop(inputs=INPUTS), units=path, management=plan)
    assert amounts(problem, "irrigation") == {2: 9}
    assert amounts(problem, "phosphorus") == {0: 12}


def test_a_table_adds_to_an_experiments_amounts_or_replaces_them_as_it_says(write):
    def irrigation(**columns):
        plan = pd.DataFrame([{"date": "2004-10-28", "irrigation": 9} | columns])
        problem = pj.Problem(Crop(inputs=INPUTS), units=write(), management=plan)
        return [sum(amounts(problem, "irrigation", unit).values()) for unit in "12"]

    own = sum(amounts(pj.Problem(Crop(inputs=INPUTS), units=write()), "irrigation").values())
    assert own > 0
    assert irrigation(unit="2") == [own, 9]
    assert irrigation(dssat="add") == [own + 9, 9]
    assert irrigation(treatment="1", dssat="Replace") == [9, 0]
    assert irrigation(unit="1", irrigation=0, dssat="replace") == [0, 0]
    with pytest.raises(pj.InputError, match="row 0: unit '1' already has irrigation"):
        irrigation()


def test_the_soil_and_the_planting_are_covariates(write):
    problem = pj.Problem(Crop(), units=write(), parameters={"size": {"column": "available_water"}})
    assert problem.parameters.set_index("parameter")["value"]["size"] == pytest.approx(140)
    expected = {
        "soil_depth": [100, 100],
        "wilting_point": [0.16, 0.16],
        "field_capacity": [0.3, 0.3],
        "saturation": [0.38, 0.38],
        "root_zone_depth": [60, 60],
        "root_zone_water": [100, 100],
        # Dry to 10 cm, then 0.25 to 50 cm, then saturated. The other treatment gives none.
        "initial_available_water": [0 + 15 + 30 + 25 + 60, 140],
        "initial_root_zone_water": [70, 100],
        "initial_water_content": [0.285, 0.3],
        "conductivity": [24 * 100 / (10 + 40 + 80)] * 2,
        "albedo": [0.13, 0.13],
        "curve_number": [76, 76],
        "plant_population": [180, 180],
        "row_spacing": [15, 15],
    }
    for name, values in expected.items():
        assert numbers(problem, name) == pytest.approx(values), name
    assert float(problem.covariates["initial_nitrogen"][0]) == pytest.approx(2.4 + 4.8 + 18 + 7.5)
    assert problem.covariates["cultivar"].tolist() == ["XX0001", "XX0002"]
    assert "Soil/MA.SOL" in " ".join(problem.description["checksums"])


@pytest.mark.parametrize(
    ("old", "new", "column", "message"),
    [
        ("*MADE040001", "*MADE040002", "clay", "soil MADE040001 is in no .SOL file"),
        ("", "", "organic_carbon", "row 5 .* has no organic_carbon, .* lack a value for it"),
        ("    60   Btg", "    10   Btg", "soil_depth", "MA.SOL, row 10: SLB must be deeper"),
        ("0.150 0.300", "0.350 0.300", "soil_depth", "MA.SOL, row 10: SLLL and SDUL must lie"),
        ("   .25", "    25", "initial_available_water", "WHX, row 22: SH2O is 25"),
    ],
)
def test_a_faulty_soil_matters_only_if_it_is_asked_for(write, old, new, column, message):
    path = write(old, new)
    assert pj.Problem(Crop(), units=path).unit_names == ["1", "2"]
    with pytest.raises(pj.InputError, match=message):
        pj.Problem(Crop(), units=path, parameters={"size": {"column": column}})


class Rooted(Crop):
    depth: float = pj.parameter(bounds=(0, 90))

    def parameters_from_soil(self, soil):
        return {"depth": soil["root_zone_depth"], "size": soil["conductivity"]}


def values_of(problem, name):
    [choice] = [own for own in problem._spec.choices if own.request.name == name]
    return np.broadcast_to(choice.values, len(problem.unit_names)).tolist()


def test_the_soil_gives_only_the_values_that_the_user_does_not(write, tmp_path):
    path = write()
    assert values_of(pj.Problem(Rooted(), units=path), "depth") == [60, 60]
    (tmp_path / "own.yaml").write_text("depth: 30", "utf-8")
    for problem in (
        pj.Problem(Rooted(depth=30), units=path),
        pj.Problem(Rooted(), units=path, parameters={"depth": 30}),
        pj.Problem(Rooted(), units=path, parameter_files=[str(tmp_path / "own.yaml")]),
    ):
        assert values_of(problem, "depth") == [30, 30]
    no_soil = write("MADE040001 by", "MADE049999 by")
    assert values_of(pj.Problem(Rooted(depth=30), units=no_soil), "size") == [1, 1]
    with pytest.raises(pj.InputError, match=r"row 5.*takes depth from the soil, but soil"):
        pj.Problem(Rooted(), units=no_soil)
    with pytest.raises(pj.InputError, match="the soil gives depth = 100, outside its bounds"):
        pj.Problem(Rooted(), units=write("0.350 0.000", "0.350 0.100"))


@pytest.mark.slow
def test_wofost_takes_its_soil_its_sowing_and_its_observations_from_an_experiment(write):
    problem = pj.Problem(
        "wofost",
        units=write(X=EXPERIMENT.replace("2  1  0  0  1", "2  1  0  1  1")),
        latitude=40,
        settings={"water_limited": True},
        parameters=wofost_cases.CEREAL | {"DEPNR": 4},
        columns={"TAGP": PAIRED["biomass"], "TWSO": PAIRED["grain"], "start": "initial_date"},
    )
    saturated_drainage = 0.4 * (0.4 - 0.3) * 60
    expected = {"SMW": 0.4 / 3, "SMFCF": 0.3, "SM0": 0.4, "RDMSOL": 60, "SOPE": saturated_drainage}
    for name, value in expected.items():
        assert values_of(problem, name) == pytest.approx([value, value]), name
    assert values_of(problem, "WAV") == pytest.approx([7, 7])
    assert values_of(problem, "SMLIM") == pytest.approx([0.25, 0.25])
    assert amounts(problem, "crop_start_to_come") == dict.fromkeys(range(10), 1)
    assert [value for *_, value in observed(problem, "TWSO")[:2]] == [1000, 5000]
    assert observed(problem, "LAI")[0] == ("1", "05150", 3)
    assert stage_days(problem, "anthesis")[0] == 10 + 66 + 140


def test_a_soil_beside_the_experiment_goes_before_the_shared_one(write):
    path = write()
    path.with_name("own.sol").write_text(SOIL.replace("0.13", "0.21"), "utf-8")
    assert numbers(pj.Problem(Crop(), units=path), "albedo") == [0.21, 0.21]


def test_a_covariate_of_the_users_own_goes_before_the_experiments(write):
    own = pd.DataFrame({"unit": ["1", "2"], "time": 9, "lai": 1, "Cultivar": ["a", "b"]})
    problem = pj.Problem(Crop(), own, units=write(), parameters={"size": {"per": "cultivar"}})
    assert {"size[a]", "size[b]"} <= {*problem.parameters["parameter"]}


def test_stages_are_dates_across_the_new_year(write):
    problem = pj.Problem(StagedCrop(), units=write())
    assert stage_days(problem, "anthesis") == [66 + 140, 66 + 135]
    assert stage_days(problem, "maturity") == [66 + 180, 66 + 175]
    assert read_table(write().with_suffix(".WHA")).text("EDAT").tolist() == ["2004-11-05", ""]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dates(datetime.date(1999, 1, 1), datetime.date(2005, 1, 1)), st.integers(1, 330))
def test_a_day_of_the_year_is_the_first_after_planting(write, planted, days):
    stage = planted + datetime.timedelta(days)
    summary = f"@TRNO   ADAT  MDAT  MDAP\n     1   {stage:%j} {stage:%y%j}{days:6}\n"
    table = read_table(write("04300", f"{planted:%y%j}", A=summary).with_suffix(".WHA"))
    assert {table.text(name)[0] for name in ("ADAT", "MDAT", "MDAP")} == {str(stage)}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("   140", "   295", "WHA, row 3: .*2004-10-21.* before"),
        ("   180", "   130", r"WHA, row 3: MDAT '130 \(before ADAT\)' is not a date"),
        ("   140", "   400", "WHA, row 3: ADAT '400' is not a date"),
    ],
)
def test_a_stage_that_cannot_be_is_refused(write, old, new, message):
    with pytest.raises(pj.InputError, match=message):
        pj.Problem(StagedCrop(), units=write(A=SUMMARY.replace(old, new)))


def test_the_same_harvest_counts_once(write):
    problem = pj.Problem(Crop(), units=write(), columns=PAIRED)
    # In the first treatment the last sample follows maturity, and in the second it is a copy.
    assert observed(problem, "grain") == [
        ("1", "05150", 100),
        ("1", "05185", 500),
        ("2", "05150", 90),
        ("2", "05175", 200.1),
    ]
    assert [value for *_, value in observed(problem, "biomass")] == [700, 1100, 600, 800, 900]
    assert len(observed(problem, "lai")) == 3


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ("05185  4000", [("05185", 400), ("05185", 500)]),
        ("05184  6000\n     1 05185  4000", [("05184", 600), ("05185", 400)]),
    ],
)
def test_samples_that_differ_from_the_harvest_are_kept(write, samples, expected):
    problem = pj.Problem(Crop(), units=write("05185  4950", samples), columns=PAIRED)
    assert [row[1:] for row in observed(problem, "grain") if row[0] == "1"][1:] == expected


def test_the_a_file_adds_nothing_that_was_not_asked_for(write):
    problem = pj.Problem(Crop(), units=write(), columns={"grain": "GWAD"})
    assert [value for *_, value in observed(problem, "grain")] == [100, 495, 90, 200]
    assert any("WHA was not used" in note for note in problem.notes)
    damaged = pj.Problem(Crop(), units=write(A=""), columns={"grain": "GWAD"})
    assert observed(damaged, "grain") == observed(problem, "grain")


def test_a_reported_harvest_dates_the_yield(write):
    path = write("0  0  0  0  1\n 2", "0  0  0  1  1\n 2", T=None)
    problem = pj.Problem(Crop(inputs=("harvest",)), units=path, columns=PAIRED, end=300)
    assert observed(problem, "grain") == [("1", "05200", 500), ("2", "05175", 200.1)]
    assert (amounts(problem, "harvest"), amounts(problem, "harvest", "2")) == ({66 + 200: 1}, {})


def test_a_yield_with_no_date_is_at_the_end(write):
    path = write(A="@TRNO   HWAM\n     1  5000\n", T=None)
    problem = pj.Problem(Crop(), units=path, columns={"grain": "HWAM"}, end="2005-07-19")
    assert observed(problem, "grain") == [("1", "05200", 500)]


def test_a_scale_serves_both_columns(write):
    columns = {"grain": {"from": "GWAD", "at_harvest": "HWAM", "scale": 2}}
    problem = pj.Problem(Crop(), units=write(), columns=columns, exclude=["2"])
    assert [value for *_, value in observed(problem, "grain")] == [2000, 10_000]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"lai": {"at_harvest": "LAIX"}}, "LAIX is the highest value of the season"),
        ({"lai": "LAIX"}, "LAIX is the highest value of the season"),
        ({"grain": {"from": "GWAD", "at_harvest": "HWAN"}}, "HWAN.*did you mean .?HWAM"),
        ({"grain": {"from": "GWAT", "at_harvest": "HWAM"}}, "GWAT.*did you mean .?GWAD"),
        ({"grain": {"from": "GWGD", "at_harvest": "HWAM", "scale": 2}}, "in different units"),
    ],
)
def test_a_wrong_column_at_harvest_is_refused(write, columns, message):
    with pytest.raises(pj.InputError, match=message):
        pj.Problem(Crop(), units=write(), columns=columns)


def test_experiments_are_pooled_whichever_files_they_have(write):
    files = [
        write(),
        write(name="Wheat/MADE0402.WH", T=None),
        write("  .75", "   .5", name="Barley/MADE0402.BA", A=None),
        write(name="Wheat/MADE0403.WH", T="@TRNO   DATE  SW1D\n     1 05010   .21\n", A=None),
    ]
    problem = pj.Problem(
        Crop(inputs=INPUTS),
        units=files,
        columns=PAIRED,
        exclude=["MADE0401-2"],
        parameters={"size": {"per": "experiment"}},
    )
    counts = problem.observations.query("output == 'grain'")["unit"].value_counts()
    assert {unit: counts.get(unit, 0) for unit in problem.unit_names} == {
        "MADE0401-1": 2,
        **dict.fromkeys(["MADE0402.BAX-1", "MADE0402.BAX-2"], 2),
        **dict.fromkeys(["MADE0402.WHX-1", "MADE0402.WHX-2"], 1),
        **dict.fromkeys(["MADE0403-1", "MADE0403-2"], 0),
    }
    assert amounts(problem, "irrigation", "MADE0402.BAX-1") == {10: 12, 76: 20}
    assert amounts(problem, "irrigation", "MADE0402.WHX-1") == {10: 18, 76: 30}
    assert "size[MADE0402.BAX]" in {*problem.parameters["parameter"]}


def test_an_experiment_or_its_observations_named_twice_never_count_twice(write):
    path = write()
    again = path.parent / ".." / "Wheat" / path.name
    with pytest.raises(pj.InputError, match="are the same experiment"):
        pj.Problem(Crop(), units=[path, again])
    own = [again.with_suffix(".WHT"), again.with_suffix(".WHA")]
    named = pj.Problem(Crop(), own, units=path, columns=PAIRED)
    assert named.observations.equals(pj.Problem(Crop(), units=path, columns=PAIRED).observations)


def test_a_list_of_tables_equals_one_table():
    rows = pd.DataFrame({"unit": ["a", "b", "a"], "time": [3, 4, 5], "lai": [1.0, 2.0, 3.0]})
    days = pd.DataFrame({"time": range(9), "tmax": 20})
    parts = pj.Problem(Crop(), [rows[:2], rows[2:]], days)
    assert parts.observations.equals(pj.Problem(Crop(), rows, days).observations)


def test_a_table_of_units_gives_an_a_file_its_years(write):
    folder = write(X=None).parent
    units = pd.DataFrame({"unit": ["a"], "treatment": [1], "start": ["2004-10-26"]})
    weathers = sorted(folder.parent.glob("Weather/*"))
    files = [folder / "MADE0401.WHT", folder / "MADE0401.WHA"]
    problem = pj.Problem(StagedCrop(), files, weathers, units=units, columns=PAIRED)
    assert stage_days(problem, "anthesis") == [66 + 140]
    assert observed(problem, "grain") == [("a", "05150", 100), ("a", "05185", 500)]


DEBRIS = [*" \t\n@*!,.-EA019", "", "-99", "1e999", "nan", "9" * 30, "é", "٣", "TRNO"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    which=st.sampled_from(["X", "A", "soil"]),
    edits=st.lists(
        st.tuples(st.integers(0, 2000), st.integers(0, 9), st.sampled_from(DEBRIS)), max_size=4
    ),
)
def test_a_mangled_experiment_is_read_or_refused(write, which, edits):
    text = {"X": EXPERIMENT, "A": SUMMARY, "soil": SOIL}[which]
    for place, length, debris in edits:
        place %= len(text)
        text = text[:place] + debris + text[place + length :]
    parameters = {"size": {"column": "initial_available_water"}}
    with contextlib.suppress(pj.InputError):
        model, path = StagedCrop(inputs=INPUTS), write(**{which: text})
        problem = pj.Problem(model, units=path, columns=PAIRED, parameters=parameters)
        assert np.isfinite(problem.observations["value"]).all()
        assert all(0 < amount < np.inf for amount in amounts(problem, "irrigation").values())


# From a separate program, which split the rows at spaces and cut the soil into slices of 1 cm.
# The treatments, and sums over them of: irrigation times its efficiency (mm), nitrogen (kg/ha),
# available and initial available water (mm), days to anthesis and to maturity, and yield (kg/ha).
# None stands for amounts that only DSSAT can compute.
TOTALS = {
    "Maize/FLSC8101.MZX": (2, 251, 396, 338.8, 174.18, 59, 113, 9760),
    "Maize/SIAZ9501.MZX": (8, 2837, 2400, 1140.8, 927.2, 624, 1128, 60540),
    "Maize/SIAZ9601.MZX": (9, 2879, 2700, 1283.4, 1251.9, 702, 1323, 82490),
    "Maize/UFGA8201.MZX": (6, 956, 1551, 965.7, 912.3, 450, 768, 40509),
    "Soybean/CLMO8501.SBX": (2, 200.25, 0, 534.08, 534.08, 96, 252, 4600),
    "Soybean/IUAM8801.SBX": (2, 0, 0, 578.6, 578.6, 94, 236, 4740),
    "Soybean/IUAM9701.SBX": (3, 0, 0, 1079.1, 1079.1, 0, 0, 12443),
    "Soybean/IUCA7901.SBX": (4, None, 0, 1129.2, 1129.2, 234, 462, 11895),
    "Soybean/LUGO9102.SBX": (6, 0, 0, 1328.1, 1328.1, 258, 598, 10679),
    "Soybean/LUGO9501.SBX": (12, 1750.5, 0, 2656.2, 2656.2, 538, 1320, 41390),
    "Soybean/OHWO8801.SBX": (1, 595, 0, 174.4, 174.4, 71, 145, 3976),
    "Soybean/UCEA7701.SBX": (3, None, 51, 504, 999, 164, 351, 9400),
    "Soybean/UFGA7801.SBX": (2, 154.5, 0, 316.8, 316.8, 90, 232, 4219),
    "Soybean/UFGA7901.SBX": (2, 84.75, 0, 316.8, 316.8, 88, 238, 5774),
    "Soybean/UFGA8401.SBX": (2, 559, 80, 316.8, 316.8, 94, 244, 5846),
    "Soybean/UFGA8501.SBX": (2, 180, 0, 316.8, 316.8, 100, 248, 6439),
    "Soybean/UFGW8801.SBX": (1, 188, 0, 142.5, 238.25, 47, 122, 2424),
    "Soybean/UFQU7901.SBX": (1, None, None, 215.1, 215.1, 45, 112, 3718),
    "Wheat/KSAS8101.WHX": (6, 639, 480, 899.1, 546.3, 1302, 1500, 19326),
}


@pytest.mark.parametrize("file", TOTALS)
def test_the_totals_of_real_experiments(reference_data, file):
    count, irrigation, nitrogen, capacity, initial, anthesis, maturity, grain = TOTALS[file]
    path = reference_data / "dssat" / file
    problem = pj.Problem(StagedCrop(), units=path, columns={"grain": "HWAM"})
    assert len(problem.unit_names) == count
    assert sum(numbers(problem, "available_water")) == pytest.approx(capacity)
    assert sum(numbers(problem, "initial_available_water")) == pytest.approx(initial)
    assert sum(stage_days(problem, "anthesis")) == anthesis
    assert sum(stage_days(problem, "maturity")) == maturity
    assert sum(value for *_, value in observed(problem, "grain")) == pytest.approx(grain / 10)

    for name, total in {"irrigation": irrigation, "nitrogen": nitrogen}.items():
        model = StagedCrop(inputs=(name,))
        if total is None:
            with pytest.raises(pj.InputError, match=f"the model reads {name}"):
                pj.Problem(model, units=path, columns={"grain": "HWAM"})
        else:
            problem = pj.Problem(model, units=path, columns={"grain": "HWAM"})
            given = [sum(amounts(problem, name, unit).values()) for unit in problem.unit_names]
            assert sum(given) == pytest.approx(total)
