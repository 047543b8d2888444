import numpy as np
import pandas as pd
import pytest
from exact import SOIL, SOIL_ERROR, soil_data

import plantjax as pj
from plantjax.estimation.bands import expecting_bands, fitted_bands
from plantjax.estimation.laplace_objective import LaplaceObjective
from plantjax.runtime import compiling, jobs


class Crowding(pj.Model):
    """It is far from linear, and its first state is random too."""

    rate: float = pj.parameter(0.3, bounds=(0, None))
    ceiling: float = pj.parameter(50.0, bounds=(0, None))

    def initial(self, draw):
        return {"mass": draw.lognormal("seed", 1.0, 0.5)}

    def step(self, state, weather, draw):
        growth = self.rate * state["mass"] / (1 + (state["mass"] / self.ceiling) ** 2)
        return {"mass": state["mass"] + draw.lognormal("growth", growth, 0.4)}

    def outputs(self, state):
        return dict(state)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "within"), [("float64", 1e-8), ("float32", 1e-3)])
def test_the_objective_s_modes_give_the_same_bands(precision, within):
    data = {"unit": [*"aaabb"], "time": [5, 12, 20, 8, 15], "mass": [6, 20, 110, 4, 30]}
    inference = pj.Problem(
        Crowding(),
        pd.DataFrame(data),
        parameters={"rate": {"per": "unit"}, "ceiling": {}},
        errors={"mass": {"law": "lognormal", "sd": 0.1}},
        precision=precision,
    ).inference
    given = inference, inference.space.start, 0.04 * np.eye(len(inference.space)), 0, None
    alone = fitted_bands(*given).columns
    shared = fitted_bands(*given, LaplaceObjective.for_problem(inference, 0).modes).columns
    for edge in ("lower", "upper"):
        np.testing.assert_allclose(shared[edge]["mass"], alone[edge]["mass"], within)


@pytest.mark.slow
@pytest.mark.parametrize("process_sd", [0, 500])
def test_expected_bands_are_the_program_that_the_fit_then_uses(
    process_sd, compilations, monkeypatch
):
    monkeypatch.setattr(jobs, "CORES", 2)
    monkeypatch.setattr(jobs, "on_cpu", lambda: True)
    problem = pj.Problem(
        "soil_carbon",
        soil_data(5, np.arange(0, 44, 2)),
        parameters=SOIL | {"decay": {}, "process_sd": process_sd, "initial_sd": process_sd},
        errors={"carbon": {"law": "normal", "sd": SOIL_ERROR}},
    )
    with expecting_bands(problem.inference):
        fit = pj.fit(problem)
    known = set(compiling._executables.values())
    assert len(fit.predictions)
    assert set(compiling._executables.values()) == known
    assert compilations.count("jit(_bands)") == compilations.count("jit(_evaluate)") == 1
    assert compilations.count("jit(_estimates)") == bool(process_sd)
