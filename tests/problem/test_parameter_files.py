from pathlib import Path

import pytest
import yaml
from tabled import Crop

import plantjax as pj
from plantjax.problem.fitted_tables import fixed_in_fit
from plantjax.problem.parameter_files import ParameterFile
from plantjax.results.publishing import publish
from plantjax.ssm.outcome import Outcome

CROP = """\
# Made up for a test
CropParameters:
    Generic: &generic
        TSUM1: [500, thermal time, [C.d]]
        AMAXTB:
        - [0.0, 4.0,
           1.5, 2e0, 0.0, 0.0]
        - assimilation
        - ['-', kg]
    Varieties:
        Early: &early
            <<: *generic
            Metadata: {Source: none}
            TSUM1: [300, thermal time, [C.d]]
            SPAN: [30, life of a leaf, [d]]
        Child:
            <<: *early
            IDSL: [1.0, photoperiod, [NA]]
            DLO: [14, day length, [h]]
"""
SOIL = """\
** a soil, with x = 3 in a comment
SOLNAM='loam, = !'
SMW = 0.2 ; TSUM1 = 4.D2  ! two on a line
AMAXTB = 0.00, 5.0,   ! first
         1.00, 6.,
         4*0.
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("crop.yaml").write_text(CROP)
    Path("loam.soil").write_text(SOIL)


def crop(*files, model=None, **parameters):
    return pj.Problem(model or Crop(), end=5, parameter_files=files, parameters=parameters)


def values(problem):
    (table,) = problem.inference.dataset.structure.static_model.tables
    rows = {row.parameter: row.value for row in problem.parameter_rows}
    return rows["TSUM1"], rows["smw"], table.x, table.y


def test_a_variety_gives_values_tables_and_settings():
    problem = crop("crop.yaml:Child")
    assert values(problem) == (300, 0.1, (0, 1.5), (4, 2))
    assert repr(problem.model.IDSL) == "1"
    assert problem.notes == ["In the parameter files, but not in this model: SPAN."]
    assert list(problem.description["checksums"]) == ["crop.yaml"]


def test_later_files_then_the_instance_then_the_config_override():
    files = "crop.yaml:Early", "loam.soil"
    assert values(crop(*files)) == (400, 0.2, (0, 1), (5, 6))
    assert values(crop(*files[::-1])) == (300, 0.2, (0, 1.5), (4, 2))
    own = Crop(TSUM1=7, smw=0.3, AMAXTB=pj.Table([0], [1]))
    assert values(crop(*files, model=own, smw=0.4)) == (7, 0.4, (0,), (1,))


def test_a_fits_fixed_values_do_not_replace_those_of_another_soil():
    fit = {"fixed": {"smw": {"value": 0.3}, "DLO": {"value": 12.0}}}
    assert fixed_in_fit(crop("loam.soil")._spec, fit) == {"DLO": 12.0}
    only_a_start = crop("loam.soil", smw={})
    assert fixed_in_fit(only_a_start._spec, fit) == {"smw": 0.3, "DLO": 12.0}


@pytest.mark.parametrize("entry", [{}, {"prior": "lognormal(900, 1)"}])
def test_a_files_value_is_the_start_of_a_free_parameter(entry):
    assert crop("loam.soil", TSUM1=entry).inference.space.start.tolist() == [400]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("crop.yaml", CROP, "name a variety.*Early, Child"),
        ("crop.yaml:Late", CROP, "no variety 'Late'.*Early, Child"),
        ("a.yaml:Late", "TSUM1: 3", "has no varieties"),
        ("a.yaml", "smw: 0.1\nAMAXTB: [0, 1,\n 2, 1,\n 1, 1]", "line 4: AMAXTB: x must increase"),
        ("a.yaml", "AMAXTB: [1, 1, 0, 0, 3, 1]", "line 1: AMAXTB: x must increase"),
        ("a.yaml", "AMAXTB: [0, 1, 2]", "pairs of x and y"),
        ("a.yaml", "\nAMAXTB: [0, 10]", r"line 2: AMAXTB\(0\) = 10 is outside"),
        ("a.yaml", "TSUM1: -3", "line 1: TSUM1 = -3 is outside"),
        ("a.yaml", "TSUM1: [3", "not valid YAML"),
        ("a.yaml", "IDSL: 0.5", "a whole number"),
        ("a.yaml", "WAV: 3", "none of its names"),
        ("a.cab", "TSUM1 = 0,5", "one number, but there are 2"),
        ("a.cab", "TSUM1 = 1\nTSUM1 = 2", "line 2: TSUM1 is already on line 1"),
        ("a.cab", "AMAXTB = 0, 1,\n 2, l", "line 2: AMAXTB: 'l' is not a number"),
        ("a.cab", "TSUM1: 3", "expected NAME = value"),
    ],
)
def test_a_bad_file_is_refused(name, text, message):
    Path(name.partition(":")[0]).write_text(text)
    with pytest.raises(pj.InputError, match=message):
        crop(name)


@pytest.mark.parametrize("name", ["crop.yaml:Early", "loam.soil"])
def test_a_copy_reads_back_as_the_values_of_the_result(name):
    problem = crop(name, TSUM1=1e-5, AMAXTB={"x": [0, 1, 2], "y": [1 / 3, 2, 3]})
    result = publish(problem, Outcome(), command="simulate", method="", seed=0, timing={})
    copy = ParameterFile.named(f"new{name}").path
    assert sorted(result.save_parameters(name, copy)) == ["AMAXTB", "TSUM1"]
    assert values(crop(f"new{name}")) == values(problem)
    with pytest.raises(pj.InputError, match="exists already"):
        result.save_parameters(name, copy)
    text = Path(copy).read_text()
    assert text.splitlines()[0] == Path(copy[3:]).read_text().splitlines()[0]
    if name.endswith("Early"):
        varieties = yaml.safe_load(text)["CropParameters"]["Varieties"]
        assert varieties["Early"]["TSUM1"] == [1e-5, "thermal time", ["C.d"]]
        assert varieties["Child"] == yaml.safe_load(CROP)["CropParameters"]["Varieties"]["Child"]


def test_every_real_variety_is_read_as_yaml_loads_it(reference_data):
    text = (reference_data / "wofost/crops/potato.yaml").read_text()
    for variety, entries in yaml.safe_load(text)["CropParameters"]["Varieties"].items():
        found = ParameterFile.named(f"potato.yaml:{variety}").read(text)
        entries.pop("Metadata")
        assert found.keys() == entries.keys()
        for name, (value, *_) in entries.items():
            numbers = [float(word.text) for word in found[name].words]
            assert numbers == (value if isinstance(value, list) else [value])
