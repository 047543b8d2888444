"""The innovations of a filter or a forecast, and the warning that they scatter too much."""

import numpy as np
import pandas as pd
import pytest
from dense import END, Crop, joint, problem, season

import plantjax as pj


def plots(true_sd, count=60, times=(4, 8, 12, 16, 20)):
    random = np.random.default_rng(0)
    leaf = 5 + np.outer(random.normal(1, 0.2, count), times)
    table = {"unit": np.repeat(np.arange(count), len(times)), "time": np.tile(times, count)}
    table["leaf"] = random.normal(leaf, true_sd).ravel()
    return pj.Problem(
        Crop(),
        pd.DataFrame(table),
        parameters={"rate": {"prior": "normal(1, 0.2)"}},
        errors={"leaf": {"law": "normal", "sd": 0.5}},
        end=END,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "run",
    [
        lambda own: pj.forecast(own, each="unit"),
        lambda own: pj.filter(own, "ekf", each="unit", joint=True),
    ],
    ids=["forecast", "ekf"],
)
def test_an_understated_error_is_found_and_a_right_one_passes(run):
    right, understated = run(plots(0.5)), run(plots(1.0))
    assert right.summary["diagnostics"]["innovation_rms"]["leaf"] == pytest.approx(1, abs=0.1)
    assert not [text for text in right.warnings if "scatter more" in text]
    assert "leaf over all 60 units scatter more than the declared error" in understated.warnings[0]
    assert (understated.status.status == "overdispersed").mean() > 0.5
    assert understated.status.innovation_rms.median() > 1.5


def test_an_innovation_allows_for_the_model_error_and_the_earlier_dates():
    table = season(times=(3, 7, 12, 16, 20)).assign(grain=np.nan)
    exact = joint(table)
    scores = np.linalg.solve(
        np.linalg.cholesky(exact.of_data), exact.observed - exact.mean[exact.places]
    )
    found = pj.filter(problem(table)).summary["diagnostics"]["innovation_rms"]["leaf"]
    assert found == pytest.approx(np.sqrt(np.mean(scores**2)))
