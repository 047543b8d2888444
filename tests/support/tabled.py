"""Models with tables. `Response` is linear in its knots, so least squares gives exact answers."""

import numpy as np
import pandas as pd

import plantjax as pj

KNOTS = [0.0, 10.0, 20.0, 30.0]
SD = 0.05


class Response(pj.Curve):
    share: pj.Table = pj.table(KNOTS, [0.8, 0.6, 0.3, 0.1], bounds=(0, 1))

    def outputs(self, time):
        return {"value": self.share(time)}


class Crop(pj.Model):
    IDSL: int = pj.setting(0)
    TSUM1: float = pj.parameter(100.0, bounds=(0, None))
    DLO: float = pj.parameter(0.0, needed=lambda crop: crop.IDSL > 0)
    smw: float = pj.parameter(0.1)
    noise: float = pj.parameter(0.0, bounds=(0, None))
    AMAXTB: pj.Table = pj.table([0, 2], [3, 1], bounds=(0, 9))

    def check_values(self):
        if self.smw > 0.5:
            raise pj.InputError("smw must be below 0.5")

    def initial(self, draw):
        return {"stage": 0.0, "mass": 0.0}

    def step(self, state, weather, draw):
        gain = draw.normal("gain", self.AMAXTB(state["stage"]), self.noise)
        return {"stage": state["stage"] + 10 / self.TSUM1, "mass": state["mass"] + gain}

    def outputs(self, state):
        return {"mass": state["mass"]}


def design(times):
    return np.transpose([np.interp(times, KNOTS, row) for row in np.eye(len(KNOTS))])


def measured(knots, seed=0, unit="a"):
    times = np.arange(0.0, 31)
    values = design(times) @ knots + np.random.default_rng(seed).normal(0, SD, len(times))
    return pd.DataFrame({"unit": unit, "time": times, "value": values})


def least_squares(data, basis=None):
    """The knots and their sds, among the combinations of the basis's columns."""
    basis = np.eye(len(KNOTS)) if basis is None else np.array(basis, float)
    matrix = design(data["time"]) @ basis
    inverse = np.linalg.inv(matrix.T @ matrix)
    knots = basis @ inverse @ matrix.T @ data["value"].to_numpy()
    return knots, SD * np.sqrt(np.diag(basis @ inverse @ basis.T))


def response(data, parameters, **options):
    errors = {"value": {"law": "normal", "sd": SD}, "model_error": False}
    return pj.Problem(Response(), data, parameters=parameters, errors=errors, **options)
