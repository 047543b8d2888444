"""Curves that take other columns of the observations beside the time."""

import numpy as np
import pandas as pd
import pytest

import plantjax as pj


class Uptake(pj.Curve):
    covariates = ("light", "dose")
    ageing: float = pj.parameter(0.0)
    per_light: float = pj.parameter(1.0)

    def outputs(self, time, light, dose):
        return {"rate": self.ageing * time + self.per_light * light + dose}


def table():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"unit": random.choice(list("ab"), 40), "time": random.integers(0, 4, 40)})
    rows["light"] = random.integers(1, 6, 40)
    rows["dose"] = 3.0 * (rows["unit"] == "b")
    return rows.assign(
        rate=0.5 * rows["time"] + 2 * rows["light"] + rows["dose"] + random.normal(size=40)
    )


def problem(rows, **options):
    errors = {"rate": {"law": "normal", "sd": 1}, "model_error": False}
    return pj.Problem(
        Uptake(), rows, parameters={"ageing": {}, "per_light": {}}, errors=errors, **options
    )


@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_rows_of_one_time_keep_their_own_covariates(precision):
    rows, columns = table(), ["unit", "time", "light", "dose"]
    units = rows[["unit", "dose"]].drop_duplicates()
    own = problem(rows.drop(columns="dose"), units=units, precision=precision)
    misses = rows["rate"] - 0.4 * rows["time"] - 2 * rows["light"] - rows["dose"]
    expected = -(misses**2 + np.log(2 * np.pi)).sum() / 2
    assert own.log_likelihood({"ageing": 0.4, "per_light": 2.0}) == pytest.approx(
        expected, rel=1e-5
    )
    read = own.observations[[*columns, "value"]].to_numpy().tolist()
    assert sorted(read) == sorted(rows[[*columns, "rate"]].to_numpy().tolist())


def test_a_missing_covariate_is_refused_by_row():
    rows = table().astype({"light": float})
    rows.loc[7, "light"] = np.nan
    with pytest.raises(pj.InputError, match="row 7: light is missing"):
        problem(rows)


@pytest.mark.slow
def test_a_fit_is_least_squares_and_predicts_each_row(tmp_path):
    rows = table()
    fit = pj.fit(problem(rows))
    expected = np.linalg.lstsq(rows[["time", "light"]], rows["rate"] - rows["dose"])[0]
    np.testing.assert_allclose(fit.estimates["estimate"], expected, rtol=1e-5)
    for own, column in ((fit.predictions, "mean"), (fit.residuals, "predicted")):
        np.testing.assert_allclose(
            own[column], own[["time", "light"]] @ expected + own["dose"], rtol=1e-4
        )
    assert len(fit.predictions) == len(rows.drop_duplicates(["unit", "time", "light"]))
    assert fit.save(tmp_path / "fit").exists()
