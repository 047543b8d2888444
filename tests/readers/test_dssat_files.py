"""The files of DSSAT and the observations of STICS, as programs and people write them."""

import calendar
import contextlib
import csv
import datetime
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import plantjax as pj
from plantjax.readers import measures, stics
from plantjax.readers.dssat import variables
from plantjax.readers.dssat.columns import cut_numbers
from plantjax.readers.formats import read_table
from plantjax.workflows.forecast.weather_scenarios import ScenarioReader
from plantjax.workflows.inspect.command import inspect

TREATMENTS = """\
*EXP.DETAILS: MADE0401BS made up

*TREATMENTS                        -------------FACTOR LEVELS------------
@N R O C TNAME.................... CU FL SA IC MP MI MF MR MC MT ME MH SM
"""
EXPERIMENT = f"""{TREATMENTS}\
 1 1 0 0 early                      1  1  0  0  1  1  0  0  0  1  0  0  1
 2 1 0 0 late, 20                   1  1  0  0  2  0  0  0  0  1  0  0  1

*CULTIVARS
@C CR INGENO CNAME
 1 BS XX0001 Long White

*FIELDS
@L ID_FIELD WSTA....  FLSA SLTX  SLDP  ID_SOIL    FLNAME
 1 MADE0001 MADE       -99 SALO   180  MADE040001 by the road

*PLANTING DETAILS
@P PDATE EDATE  PPOP
 1 04100   -99    10
! 1 04090   -99    10
 2 04110   -99    10

*IRRIGATION AND WATER MANAGEMENT
@I  EFIR IRNAME
 1   .75 -99
@I IDATE  IROP IRVAL
 1 04105 IR001    12
 1 04115 IR001   7.5

*TILLAGE AND ROTATIONS
@T TDATE TIMPL  TDEP TNAME
 1 04090 TI005    20 plough

*SIMULATION CONTROLS
@N GENERAL     NYERS NREPS START SDATE
 1 GE              1     1     S 04090
@N MANAGEMENT  PLANT IRRIG
 1 MA              R     R
"""
SERIES = """\
*EXP. DATA (T): made up
@TRNO   DATE  RWAD  LWAD  LDAD  SW1D
     1  4095   -99 -99.0   -99  0.21
     1 04120  300.   500    40
     2 04120   100   200   -99
@TRNO   DATE  LAID
     2 04115  0.25
"""
MODIFICATIONS = """
*ENVIRONMENT MODIFICATIONS
@E ODATE EDAY  ERAD  EMAX  EMIN  ERAIN ECO2  EDEW  EWIND ENVNAME
"""
SHADE = " 1 04112 A   0 M 0.5 A   4 S   2 M0.00 A   0 A   0 A   0 shade\n"
OUTPUT = """\
*GROWTH ASPECTS OUTPUT FILE

*RUN   1        : made up
 MODEL          : BSCER048 - Sugarbeet
 TREATMENT  7   : early

@YEAR DOY   DAS   DAP   LAID   RWAD
 2004 120    30    20  0.500    300

*RUN   2        : made up
 TREATMENT 12   : late

@YEAR DOY   DAS   DAP   LAID   RWAD
 2004 121    31    11  0.250    100
"""


def weather(*years, radiation=10.0, days=range(1, 367)):
    rows = [
        f"{year % 100:02}{day:03}{radiation:6.1f}  20.0  10.0   2.0\n"
        for year in years
        for day in days
        if day <= 365 + calendar.isleap(year)
    ]
    return "*WEATHER DATA : made up\n@DATE  SRAD  TMAX  TMIN  RAIN\n" + "".join(rows)


WEATHER = weather(2004, days=range(95, 125))


@pytest.fixture
def write(tmp_path):
    def write(text, name="file.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


@pytest.fixture
def load(write):
    """The study of an experiment, with further lines under [data] and its weather files by name."""

    def load(experiment=EXPERIMENT, series=SERIES, data="", files=None):
        write(experiment, "Beet/MADE0401.BSX")
        write(series, "Beet/MADE0401.BST")
        for name, text in ({"MADE0401.WTH": WEATHER} if files is None else files).items():
            write(text, f"Weather/{name}")
        columns = "" if "columns" in data else 'columns = { root = "RWAD" }'
        config = f'model = "lnas"\n[data]\nunits = "Beet/MADE0401.BSX"\n{columns}\n{data}'
        return pj.load(write(config, "config.toml"))._spec

    return load


def values(observations):
    rows = observations[["unit", "time", "output", "value"]].to_numpy().tolist()
    return {tuple(row[:3]): row[3] for row in rows}


def starts(spec):
    return dict(zip(spec.unit_names, spec.start_dates.astype(str), strict=True))


def season(spec, unit, name):
    row = spec.seasons.weather_row[spec.unit_names.index(unit)]
    return spec.seasons.weathers[row][name].tolist()


def modified(rows):
    return (
        EXPERIMENT.replace("0  0  0  0  1  0  0  1", "0  0  0  0  1  1  0  1")
        + MODIFICATIONS
        + rows
    )


def test_each_treatment_starts_on_its_own_planting_date_whatever_the_tillage(load):
    spec = load(EXPERIMENT.replace("\n", "\r\n"), data="start = 2004-04-01")
    assert starts(spec) == {"1": "2004-04-09", "2": "2004-04-19"}
    assert values(spec.observation_table()) == pytest.approx(
        {("1", 20, "root"): 30, ("2", 10, "root"): 10, ("2", 5, "lai"): 0.25}
    )


def test_treatments_and_levels_have_three_columns(load):
    experiment = EXPERIMENT.replace(" 1 1 0 0", "10 1 0 0").replace(" 2 1 0 0", "1001 0 0")
    experiment = experiment.replace("  0  0  2  0", "  0  0102  0").replace(" 2 04110", "10204110")
    spec = load(experiment, SERIES.replace("     1 ", "    10 ").replace("     2 ", "   100 "))
    assert starts(spec) == {"10": "2004-04-09", "100": "2004-04-19"}
    assert values(spec.observation_table())["100", 10, "root"] == pytest.approx(10)


def test_levels_that_an_accent_has_moved_are_read(load):
    spec = load(EXPERIMENT.replace("late, 20  ", "été, 20 "))
    assert starts(spec)["2"] == "2004-04-19"


def test_every_section_is_at_hand_by_treatment(write):
    experiment = read_table(write(EXPERIMENT)).experiment
    early, late = experiment.treatments
    assert [r.cells["IRVAL"] for r in experiment.records(early, "MI", "IDATE")] == ["12", "7.5"]
    assert experiment.records(late, "MI", "IDATE") == []
    assert experiment.value(late, "CU", "CNAME") == "Long White"
    assert experiment.value(late, "FL", "ID_SOIL") == "MADE040001"
    assert late.name == "late, 20"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" 2 1 0 0", " 1 2 0 0", "row 6: treatment 1 has a second row, as in a sequence"),
        (" 2 04110", " 3 04110", r"row 6: treatment 2 \(MP 2\) has no planting date"),
        (" 2 04110", " 2 04400", "treatment 2 .* has PDATE '04400', which is not a year and a day"),
        ("R     R", "A     R", "row 5: treatment 1 has automatic planting"),
        ("MADE       -99", "MADE0402   -99", "treatment 1 needs the weather file MADE0402.WTH"),
        ("MADE       -99", "-99        -99", "treatment 1 has no weather station"),
        ("0  1  0  0  1\n\n", "0  1  3  0  1\n\n", "treatment 2 has ME 3, but"),
        ("0  1  0  0  1\n\n", "0  ?  0  0  1\n\n", "row 6: the treatment's number and levels"),
    ],
)
def test_what_cannot_be_placed_is_refused(load, old, new, message):
    with pytest.raises(pj.InputError, match=message):
        load(EXPERIMENT.replace(old, new))


def test_a_faulty_treatment_can_be_excluded(load):
    spec = load(EXPERIMENT.replace(" 2 04110", " 2   -99"), data='exclude = ["2"]')
    assert starts(spec) == {"1": "2004-04-09"}


def test_a_simulation_from_emergence_needs_no_planting_date(load):
    experiment = EXPERIMENT.replace("04110   -99", "  -99 04112").replace("S 04090", "E 04090")
    assert starts(load(experiment)) == {"1": "2004-04-09", "2": "2004-04-21"}


def test_a_fallow_is_left_out_unless_a_crop_was_measured_in_it(load):
    fallow = EXPERIMENT.replace("  0  0  2  0", "  0  0  0  0")
    assert load(fallow, SERIES.partition("     2")[0]).unit_names == ["1"]
    with pytest.raises(pj.InputError, match=r"treatment 2 \(MP 0\) has no planting date"):
        load(fallow)


def test_observations_of_a_treatment_that_the_experiment_lacks_are_noted(load):
    spec = load(series=SERIES + "     5 04115  0.75\n")
    assert any(note.endswith("not in the experiment were left out: 5.") for note in spec.notes)


def test_the_config_has_the_weather_of_one_missing_station(load):
    files, data = {"own.txt": WEATHER}, 'weather = "Weather/own.txt"'
    assert season(load(data=data, files=files), "2", "radiation") == [10] * 10
    two = EXPERIMENT.replace("1  1  0  0  2", "1  2  0  0  2")
    two = two.replace("by the road\n", "\n 2 MADE0002 AWAY\n")
    with pytest.raises(pj.InputError, match=r"AWAY0401.WTH.* cannot stand for two stations"):
        load(two, data=data, files=files)


@pytest.mark.parametrize(
    ("station", "files", "used"),
    [
        ("MADE    ", {"MADE0401": [2004], "made0501": [2005], "MADE0601": [2006]}, 3),
        ("MADE0407", {"MADE0407": [2004], "MADE0507": [2005], "MADE0607": [2006]}, 3),
        ("MADE0304", {"MADE0304": [2003, 2004, 2005, 2006]}, 1),
        ("MADE0307", {"MADE0307": [2003], "MADE0407": [2004, 2005], "MADE0607": [2006]}, 2),
        ("MADE    ", {"MADE": [2004, 2005, 2006]}, 1),
    ],
)
def test_a_season_takes_as_many_of_its_stations_files_as_it_needs(load, station, files, used):
    texts = {f"{name}.WTH": weather(*years) for name, years in files.items()}
    texts |= {"MADE0502.WTH": weather(2005, radiation=3), "MADE0701.WTH": "not needed"}
    experiment = EXPERIMENT.replace("MADE       -99", f"{station}   -99")
    spec = load(experiment, SERIES.replace("1 04120", "1 06050"), files=texts)
    days = (datetime.date(2006, 2, 19) - datetime.date(2004, 4, 9)).days
    assert season(spec, "1", "radiation") == [10] * days
    assert len(spec.weather_files[0]) == used


def test_modifications_hold_from_their_date_and_do_not_add_up(load):
    later = " 1 04115 A   0 S  12 R  30 A   0 A   0 R 550 A   0 A   0\n"
    spec = load(modified(SHADE + later + " 1 04118" + "R370.".rjust(36)))
    assert season(spec, "2", "radiation") == [10] * 2 + [5] * 3 + [0.05] * 3 + [10] * 2
    assert season(spec, "2", "tmean") == [15] * 2 + [16] * 3 + [20] * 3 + [15] * 2
    assert season(spec, "1", "radiation") == [10] * 20
    assert any("minimum temperature, rain, CO₂" in note for note in spec.notes)


def test_par_and_a_recorded_mean_follow_what_is_modified(load):
    text = WEATHER.replace("RAIN", "RAIN   PAR   T2M").replace(" 2.0\n", " 2.0  22.0  14.0\n")
    spec = load(modified(SHADE), files={"MADE0401.WTH": text})
    assert season(spec, "2", "tmean") == [14] * 2 + [16] * 8
    table = spec.sources.weather(spec.weather_files[1][0])
    assert (table.numbers("PAR")[[0, -1]].tolist(), table.numbers("RAIN")[-1]) == ([22, 11], 0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("M 0.5", "X 0.5", "ERAD 'X 0.5' cannot be applied"),
        ("M 0.5", "M -99", "ERAD 'M -99' cannot be applied"),
        ("A   4", "    4", "EMAX '4' cannot be applied"),
        ("04112", "  -99", "ODATE '-99' is not a year and a day"),
    ],
)
def test_a_modification_that_cannot_be_applied_is_refused_by_name(load, old, new, message):
    with pytest.raises(pj.InputError, match=message):
        load(modified(SHADE.replace(old, new)))


def test_other_weather_does_not_escape_a_modification(load):
    rows = "".join(f"2004-04-{day:02},10,15\n" for day in range(1, 31))
    files = {"own.csv": "date,radiation,tmean\n" + rows}
    with pytest.raises(pj.InputError, match=r"changes radiation, .* only to a DSSAT weather file"):
        load(modified(SHADE), data='weather = "Weather/own.csv"', files=files)


def test_the_scenarios_of_a_forecast_do_not_escape_a_modification(load):
    def scenarios(row):
        spec = load(modified(row), files={"MADE0401.WTH": weather(2003, 2004)})
        return ScenarioReader(spec, {}, [], []).weathers(1, 5, 10)[0]

    assert scenarios(" 1 04112 A   0 A   0 A   0 A   0 M   0") == ["2003"]  # lnas reads no rain
    with pytest.raises(pj.InputError, match=r"modification 1 of MADE0401.BSX changes radiation"):
        scenarios(SHADE)


ENDS = [5, 11, 17, 23, 29, 35]


@pytest.mark.parametrize(
    ("line", "cells"),
    [
        ("04001   4.5 -3.40-11.60  0.00", "04001|4.5|-3.40|-11.60|0.00|"),
        ("04001  1234123456", "04001|1234|123456|||"),
        ("04001   4.5A  3.4E-12.5         7.0", "04001|4.5|3.4|-12.5||7.0"),
        ("04001   4.5         0.1   0.0   7.0  estimated", "04001|4.5||0.1|0.0|7.0"),
        ("04001   4.5         0.1   0.0   7.0   99", "04001|4.5||0.1|0.0|7.0"),
        ("04001   4.5 a b c d e f g h", "04001|4.5|?|?|?|?"),
        ("04001 4.5 3.4 0.1 0 7 typed by hand", "04001|4.5|3.4|0.1|0|7"),
        ("04001\t4.5\t3.4\t0.1\t0\t1.2E+1", "04001|4.5|3.4|0.1|0|1.2E+1"),
        ("2004001   4.5   3.4           0", "2004001|4.5|3.4||0|"),
        ("04001   4.5   3.4 1 0.1   0.0", "04001|4.5|3.4|?|?|?"),
    ],
)
def test_values_are_cut_at_the_columns_of_their_names(line, cells):
    found = ["?" if "out of line" in cell else cell for cell in cut_numbers(line, ENDS)]
    assert found == cells.split("|")


@given(
    st.lists(
        st.just("") | st.from_regex(r"-?[0-9]{1,3}\.?[0-9]?", fullmatch=True),
        min_size=5,
        max_size=5,
    ),
    st.sampled_from(["", "  a remark", "\tsee 3 above"]),
)
def test_any_row_that_is_in_line_gives_its_values_back(cells, remark):
    line = "04001" + "".join(cell.rjust(6) for cell in cells) + remark
    assert cut_numbers(line.rstrip(), ENDS) == ["04001", *cells]


@pytest.mark.parametrize(
    "row", ["04{day}  1O.0  20.0  10.0", "04{day} 1 2 1", "04999  10.0", "lost"]
)
def test_a_faulty_row_of_weather_matters_only_inside_a_season(load, row):
    def faulty(day):
        return {"MADE0401.WTH": re.sub(f"04{day}.*", row.format(day=day), WEATHER)}

    assert season(load(files=faulty("096")), "1", "radiation") == [10] * 20
    with pytest.raises(pj.InputError, match="is missing on 2004-04-14"):
        load(files=faulty("105"))


@pytest.mark.parametrize(
    "text",
    [
        "@DATE  SRAD  TMAX  TMIN\n04001  12.0  20.0  10.0" + "\0" * 20_000,
        "@DATE  SRAD  TMAX  TMIN\n04001  12.0  20.0  10.0\0\0\0\0\r\n\x1a",
        "@DATE  SRAD  TMAX  TMIN\n* a remark\n 4001  12,0  20,0  10,0",
        "$WEATHER\n@  DATE    T2M   TMIN   TMAX   SRAD\n2004001   15.0    9.0   20.0   12.0",
        "$WEATHER\n@YEAR DOY  SRAD  TMAX  TMIN\n 2004   1  12.0  20.0  10.0",
    ],
    ids=range(5),
)
def test_weather_as_it_is_saved(write, text):
    about = inspect(write(text)).summary
    assert (about["format"], about["first"], about["days"]) == ("DSSAT weather", "2004-01-01", 1)
    assert (about["mean"]["radiation"], about["mean"]["tmean"]) == (12, 15)


def test_a_date_of_three_digits_is_in_2000_only_if_the_file_is(write):
    text = "@TRNO   DATE  RWAD\n     1    45   300\n"
    assert read_table(write(text, "MADE9901.BST")).text("DATE").tolist() == ["2000-02-14"]
    assert read_table(write(text + "     1 99350   100")).text("DATE")[0] == "2000-02-14"
    with pytest.raises(pj.InputError, match="row 2: DATE '45' is not a year and a day"):
        read_table(write(text, "MADE8501.BST"))


def test_a_fault_in_a_series_matters_only_in_the_columns_that_are_used(load):
    series = (
        SERIES.replace("LDAD  SW1D", "LDAD  LDAD") + "a remark\n* another\n     1 04118     1\n"
    )
    assert values(load(series=series).observation_table())["1", 18, "lai"] == 1
    with pytest.raises(pj.InputError, match=r"row 5: RWAD '1 00 \(out of line\)' is not a number"):
        load(series=SERIES.replace("   100", "  1 00"))


def test_the_old_code_for_a_missing_value_is_no_mass(load):
    assert len(load(series=SERIES.replace("   100", "   -9.")).observation_table()) == (
        len(load().observation_table()) - SERIES.count("   100")
    )


def test_units_come_from_the_list_of_variables(load):
    data = 'columns = { root = "RWAD", leaf = { from = "LWAD", plus = "LDAD" } }'
    assert values(load(data=data).observation_table())["1", 20, "leaf"] == pytest.approx(54)
    cane = load(series=SERIES.replace(" RWAD", "SMDMD"), data='columns = { root = "SMDMD" }')
    assert values(cane.observation_table())["2", 10, "root"] == pytest.approx(10_000)


@pytest.mark.parametrize("code", ["ZWAD", "SSAD"])
def test_an_unknown_unit_is_asked_for(load, code):
    series = SERIES.replace("RWAD", code)
    with pytest.raises(pj.InputError, match=f"{code} is in a unit that plantjax does not know"):
        load(series=series, data=f'columns = {{ root = "{code}" }}')
    spec = load(series=series, data=f'columns = {{ root = {{ from = "{code}", unit = "kg/ha" }} }}')
    assert values(spec.observation_table())["2", 10, "root"] == pytest.approx(10)


def test_stics_units_come_from_its_list_too(write):
    def root(column):
        text = "ian;mo;jo;jul;lai(n);matuber;mafruit_kg_ha;msrac_n;mabeet\n2004;4;19;110;2;3;4;5;6"
        files = write(text, "beet.obs"), write(WEATHER)
        problem = pj.Problem("lnas", *files, start="2004-04-09", columns={"root": column})
        return values(problem.observations)

    assert root("matuber") == pytest.approx({("1", 10, "root"): 300, ("1", 10, "lai"): 2})
    assert root("mafruit_kg_ha")["1", 10, "root"] == pytest.approx(0.4)
    assert root("msrac")["1", 10, "root"] == pytest.approx(500)
    with pytest.raises(pj.InputError, match="mabeet is in a unit that plantjax does not know"):
        root("mabeet")


def test_a_unit_claims_its_treatment(write):
    def problem(rows):
        units = write("unit,observations,treatment\n" + rows, "units.csv")
        columns = {"root": "RWAD"}
        return pj.Problem(
            "lnas", None, write(WEATHER), units=units, start="2004-04-09", columns=columns
        )

    write(SERIES, "t")
    write("time,root\n1,5\n", "own.csv")
    assert values(problem("fed,t,2\nours,own.csv,").observations) == pytest.approx(
        {("fed", 15, "lai"): 0.25, ("fed", 20, "root"): 10, ("ours", 1, "root"): 5}
    )
    with pytest.raises(pj.InputError, match=r"units.csv, row 2: .* has treatments 1, 2; give"):
        problem("fed,t,")
    with pytest.raises(pj.InputError, match="row 3: another unit has the same treatment"):
        problem("a,t,1\nb,t,1")


def test_daily_outputs_are_series_by_treatment(write):
    files = write(OUTPUT, "PlantGro.OUT"), write(WEATHER)
    problem = pj.Problem("lnas", *files, start="2004-04-09", columns={"root": "RWAD"})
    assert values(problem.observations) == pytest.approx(
        {
            ("7", 20, "root"): 30,
            ("7", 20, "lai"): 0.5,
            ("12", 21, "root"): 10,
            ("12", 21, "lai"): 0.25,
        }
    )
    with pytest.raises(pj.InputError, match="row 14: this is a second run of treatment 7"):
        inspect(write(OUTPUT.replace("MENT 12", "MENT  7")))


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("*SOILS: made up\n*MADE040001\n@  SLB  SLLL\n     5  0.15\n", "soil file"),
        ("*SUMMARY : MADE0401BS\n@   RUNNO   TRNO\n        1      1\n", "summary of simulations"),
        ("*BEET CULTIVARS\n@VAR#  VRNAME..  P1\nXX0001 White    900\n", "file of cultivars"),
    ],
)
def test_other_files_are_named_for_what_they_are(write, text, kind):
    with pytest.raises(pj.InputError, match=f"this is a DSSAT {kind}"):
        inspect(write(text))


DEBRIS = [
    *" \t\n\r\0\x1a@*!$,.-EAMR019",
    "",
    "-99",
    "1e308",
    "nan",
    "9" * 30,
    "é",
    "٣",
    "DATE",
    "TRNO",
]
EDITS = st.lists(
    st.tuples(st.integers(0, 2000), st.integers(0, 9), st.sampled_from(DEBRIS)), max_size=4
)
SAMPLES = [modified(SHADE), SERIES, WEATHER, OUTPUT]


def mangled(text, edits):
    for place, length, debris in edits:
        place %= len(text)
        text = text[:place] + debris + text[place + length :]
    return text


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(which=st.integers(0, 3), edits=EDITS)
def test_a_mangled_file_is_read_or_refused(write, load, which, edits):
    texts = [mangled(text, edits) if i == which else text for i, text in enumerate(SAMPLES)]
    with contextlib.suppress(pj.InputError):
        assert np.isfinite(
            list(inspect(write(texts[which])).summary.get("mean", {}).values())
        ).all()
    with contextlib.suppress(pj.InputError):
        spec = load(texts[0], texts[1 if which < 3 else 3], files={"MADE0401.WTH": texts[2]})
        assert all(np.isfinite(own["radiation"]).all() for own in spec.seasons.weathers)


def test_our_units_are_those_of_the_programs_lists(reference_data):
    lines = (reference_data / "variables/DATA.CDE").read_text("latin-1").splitlines()
    described = {line[:6].strip().lower(): re.sub(r" ?\[\w+\]", "", line[7:80]) for line in lines}
    spelled = {"kg/ha": "kg ?/ha", "t/ha": "(t|ton|Mg)/ha", "m": r"\(m[);]", "%": r"%|\(fr"}
    spelled |= {"m2/m2": "area index", "/m2": r"\(no/m2\)", "days": "Days after"}
    spelled |= {unit: rf"\({unit}/[a-z]+\)" for unit in ("g", "mg", "cm2")}
    for code, unit in variables.VARIABLES.units.items():
        if unit != "-":
            assert re.search(spelled.get(unit, rf"\({unit}\)"), described[code]), code

    with (reference_data / "variables/stics_outputs.csv").open(encoding="latin-1") as file:
        rows = csv.DictReader(file, delimiter=";")
        listed = {row["Name"].removesuffix("(n)").lower(): row["Unit"] for row in rows}
    for name, unit in stics.VARIABLES.units.items():
        if measures.is_known(listed[name]):
            assert measures.conversion(listed[name], unit) == (0, 1), name


def test_every_real_experiment_has_its_treatments_on_their_planting_dates(reference_data):
    files = sorted((reference_data / "dssat").glob("*/*X"))
    assert len(files) >= 19
    for file in files:
        text = file.read_text("latin-1")
        planting = text.partition("*PLANTING")[2].partition("\n*")[0]
        dates = dict(re.findall(r"^ ?(\d+) (\d{5})", planting, re.MULTILINE))
        rows = text.partition("*TREATMENTS")[2].partition("\n*")[0].splitlines()
        expected = {
            row.split()[0]: datetime.date.strptime(dates[row.split()[-9]], "%y%j")
            for row in rows
            if row[:2].strip().isdecimal()
        }
        problem = pj.Problem("lnas", units=file, columns={"total": "CWAD"})
        assert dict(zip(problem.unit_names, problem.start_dates.tolist(), strict=True)) == expected


def test_a_real_season_across_two_files(reference_data):
    units = reference_data / "formats/dssat/KSAS8101.WHX"
    dataset = pj.Problem("lnas", units=units, columns={"total": "CWAD"}).inference.dataset
    assert dataset.steps.tolist() == [251] * 6  # from 16 October 1981 to 24 June 1982


@pytest.mark.parametrize(
    ("unit", "units", "columns"),
    [
        ("carrington_2015", "dssat/NDCR1501.BSX", {"leaf": "CWAD", "root": "RWAD"}),
        ("bucharest_1997", "dssat/BU019701.BSX", {"leaf": "LWAD", "root": "RWAD"}),
        ("stics_1994", None, {"leaf": {"from": "masec", "minus": "mafruit"}, "root": "mafruit"}),
    ],
)
def test_real_seasons_equal_their_csv_files(reference_data, unit, units, columns):
    beet, formats = reference_data / "beet", reference_data / "formats"
    others = {"carrington_2014", "carrington_2015", "bucharest_1997", "stics_1994"} - {unit}
    clean = pj.Problem("lnas", beet / "observations.csv", units=beet / "units.csv", exclude=others)
    if units:
        own = pj.Problem("lnas", units=formats / units, columns=columns)
    else:
        files = formats / "stics/sugarbeet.obs", formats / "stics/climbetj.1994"
        own = pj.Problem("lnas", *files, start="1994-04-18", columns=columns)
    for ours, theirs in zip(own.inference.observations, clean.inference.observations, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)
    for name, weather in clean.inference.dataset.weather.items():
        np.testing.assert_allclose(own.inference.dataset.weather[name], weather, rtol=1e-12)
