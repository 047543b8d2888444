"""Sobol and Morris indices against functions whose indices are known."""

import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import plantjax as pj
from plantjax.cli.commands import app


class Ishigami(pj.Curve):
    x1: float = pj.parameter(0.0)
    x2: float = pj.parameter(0.0)
    x3: float = pj.parameter(0.0)

    def outputs(self, time):
        return {"y": jnp.sin(self.x1) * (1 + 0.1 * self.x3**4) + 7 * jnp.sin(self.x2) ** 2}


class Line(pj.Curve):
    level: float = pj.parameter(1.0)
    slope: float = pj.parameter(1.0)
    idle: float = pj.parameter(1.0)

    def outputs(self, time):
        return {"y": self.level + self.slope * time, "root": jnp.sqrt(self.level)}


def line(method="sobol", random=None, outputs="y", **parameters):
    problem = pj.Problem(Line(), end=4, parameters=parameters, random=random)
    return pj.sensitivity(problem, method, outputs=outputs, trajectories=5)


def at_end(result):
    table = result.sensitivity
    return table[table.time == table.time.max()].set_index("parameter")


def test_sobol_indices_of_the_ishigami_function():
    ranges = {name: {"bounds": [-math.pi, math.pi]} for name in ("x1", "x2", "x3")}
    problem = pj.Problem(Ishigami(), end=1, parameters=ranges)
    found = at_end(pj.sensitivity(problem, "sobol", samples=8192))
    parts = np.array([(1 + math.pi**4 / 50) ** 2 / 2, 49 / 8, math.pi**8 * 8 / 22500])
    first, second, joint = parts / parts.sum()
    assert found.first_order.tolist() == pytest.approx([first, second, 0], abs=0.01)
    assert found.total.tolist() == pytest.approx([first + joint, second, joint], abs=0.01)
    assert found.sd.iloc[0] == pytest.approx(math.sqrt(parts.sum()), rel=0.005)
    assert (found.total_se < 0.02).all()


def test_indices_follow_time_and_name_what_is_not_worth_estimating():
    result = line("both", level={"bounds": [0, 2]}, slope={"bounds": [0, 1]}, idle={})
    level = result.sensitivity.query("parameter == 'level'")
    assert level.total.to_numpy() == pytest.approx(4 / (4 + level.time**2), abs=0.01)
    assert at_end(result).mu.tolist() == pytest.approx([2, 4, 0])
    assert at_end(result).sigma.tolist() == pytest.approx([0, 0, 0], abs=1e-12)
    assert result.summary["notes"][-1].endswith("worth estimating: idle.")


def test_random_parameters_vary_as_plants_do_and_priors_as_they_say():
    random = {"random": {"law": "lognormal", "sd": 0.5}}
    found = at_end(line(level=random, slope={"prior": "normal(1, 0.2)"}))
    variance = math.exp(0.25) * math.expm1(0.25)
    assert found.total["level"] == pytest.approx(variance / (variance + 0.64), abs=0.02)


def test_correlated_parameters_share_one_index():
    random = {"random": {"law": "normal", "sd": 1}}
    parameters = {"level": random, "slope": random, "idle": {}}
    problem = pj.Problem(
        Line(), end=4, parameters=parameters, random={"correlated": [["level", "slope"]]}
    )
    start = {"random.level.slope.correlation": -0.5}
    found = at_end(pj.sensitivity(problem, start_from=start, outputs="y", trajectories=5))
    assert found.total.to_dict() == pytest.approx({"level + slope": 1, "idle": 0}, abs=0.01)
    assert found.sd.iloc[0] == pytest.approx(math.sqrt(1 + 16 - 4), rel=0.01)


def test_parameters_that_are_correlated_through_another_share_one_index():
    groupings = {"x1": ["site"], "x2": ["site", "genotype"], "x3": ["genotype"]}
    parameters = {
        name: {"prior": "normal(0, 0.01)", "random": {"law": "normal", "by": dict.fromkeys(by, 1)}}
        for name, by in groupings.items()
    }
    units = pd.DataFrame({"unit": ["a", "b"], "site": ["n", "s"], "genotype": ["A", "B"]})
    random = {"correlated": [list(groupings)]}
    problem = pj.Problem(Ishigami(), units=units, end=1, parameters=parameters, random=random)
    with pytest.raises(pj.InputError, match=r"x1 \+ x2 \+ x3 are correlated and nothing else"):
        pj.sensitivity(problem)


def test_one_group_of_correlated_parameters_and_nothing_else_is_refused():
    parameters = {name: {"random": {"law": "normal", "sd": 1}} for name in ("level", "slope")}
    problem = pj.Problem(
        Line(), end=4, parameters=parameters, random={"correlated": [["level", "slope"]]}
    )
    with pytest.raises(pj.InputError, match="nothing else varies"):
        pj.sensitivity(problem)


def test_process_noise_has_its_share():
    parameters = {"decay": 0, "process_sd": 100, "initial_carbon": {"prior": "normal(16000, 300)"}}
    found = at_end(pj.sensitivity(pj.Problem("soil_carbon", end=3, parameters=parameters), "sobol"))
    assert found.total.tolist() == pytest.approx([0.75, 0.25], abs=0.05)


def test_failed_runs_are_left_out_and_reported():
    result = line(outputs="root", level={"bounds": [-1, 4]})
    assert not result.converged
    assert "not finite in 3" in result.warnings[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to vary"),
        ({"level": {"start": 0}}, "give it bounds or a prior"),
        ({"level": {}, "outputs": "roots"}, "did you mean 'root'"),
        ({"level": {}, "method": "fast"}, "'sobol' or 'morris'"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(pj.InputError, match=message):
        line(**arguments)


def test_the_command_writes_its_tables_and_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in ("init soil_carbon", "sensitivity soil_carbon/config.toml --out out"):
        assert CliRunner().invoke(app, command).exit_code == 0
    assert pj.load_result("out").ranking.parameter[0] == "initial_carbon"
    assert "What matters, and when" in (tmp_path / "out/report.html").read_text()
