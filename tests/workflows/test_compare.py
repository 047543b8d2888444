"""The scores of `compare`, against theory."""

import numpy as np
import pytest
from heights import TIMES, line
from scipy import stats
from soil_kalman import REACH, soil

import plantjax as pj
from plantjax.ssm.batched_model import Band
from plantjax.workflows.compare.comparison import crps


def test_crps_is_the_closed_form_for_a_gaussian():
    truths = np.linspace(-3, 3, 7)
    normal = stats.norm
    exact = truths * (2 * normal.cdf(truths) - 1) + 2 * normal.pdf(truths) - np.pi**-0.5
    np.testing.assert_allclose(crps(Band(0, -REACH, REACH), truths), exact, atol=2e-3)


@pytest.mark.slow
def test_a_comparison_scores_an_exact_filter_as_theory_says(tmp_path):
    run = pj.compare(soil(), datasets=400, filters=["ekf", "bootstrap"], particles=[10])
    exact, rough = (row for _, row in run.details.iterrows())
    assert exact["coverage"] == pytest.approx(0.95, abs=0.015)
    assert exact["crps"] == pytest.approx(exact["rmse"] / np.sqrt(np.pi), rel=0.03)
    assert abs(exact["bias"]) < 0.08 * exact["rmse"]
    assert rough["coverage"] < 0.85
    assert rough["crps"] > exact["crps"]
    assert "The best filter is ekf" in run.save(tmp_path).read_text("utf-8")


@pytest.mark.slow
def test_a_comparison_scores_an_estimator_against_the_given_truth():
    run = pj.compare(line(), datasets=60, truth={"slope": 5, "error.height.sd": 0.5})
    row = run.details.set_index("quantity").loc["slope"]
    assert row["size"] == 5
    assert row["rmse"] == pytest.approx(0.5 / np.sqrt(len(TIMES) * TIMES.var()), rel=0.27)
    assert row["coverage"] >= 0.87


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pj.compare(soil(), filters=["ekff"]), "did you mean 'ekf'"),
        (lambda: pj.compare(line(), truth={"slop": 1}), "did you mean 'slope'"),
        (lambda: pj.compare(soil(), estimators=["mle"]), "no parameter is free"),
    ],
)
def test_what_cannot_be_done_is_refused(call, message):
    with pytest.raises(pj.InputError, match=message):
        call()
