"""The parametric bootstrap and its simulated data sets."""

import pytest
from heights import LINE, TIMES, line
from scipy import stats

import plantjax as pj
from plantjax.cli.examples import examples
from plantjax.estimation.replicates import synthesise


def test_the_bootstrap_of_a_regression_gives_students_interval():
    fit, exact = pj.fit(line(), bootstrap=2000), stats.linregress(TIMES, LINE["height"])
    row = fit.estimates.set_index("parameter").loc["slope"]
    margin = stats.t.ppf(0.975, 6) * exact.stderr
    assert row["estimate"] == pytest.approx(exact.slope)
    assert row["upper"] - row["lower"] == pytest.approx(2 * margin, rel=0.08)
    assert len(fit.replicates) == 2000


def test_simulated_zeros_are_censored_as_the_real_ones_are():
    inference = pj.load(examples()["beet"] / "config.toml").inference
    for readings in synthesise(inference, None, 3, seed=0).observations:
        assert readings.censored.any()
        assert set(readings.value[readings.censored]) <= set(
            inference.observations.value[inference.observations.censored]
        )
        assert (readings.value > 0).all()


def test_too_few_replicates_are_refused():
    with pytest.raises(pj.InputError, match="40 replicates or more"):
        pj.fit(line(), bootstrap=5)
