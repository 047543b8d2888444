"""Simulated harvests of two outputs that rise linearly, and a curve to fit to them."""

import numpy as np
import pandas as pd

import plantjax as pj


class Trend(pj.Curve):
    level: float = pj.parameter(10.0)
    slope: float = pj.parameter(1.0)
    bend: float = pj.parameter(0.0)
    ratio: float = pj.parameter(1.0)
    offset: float = pj.parameter(0.0)

    def outputs(self, time):
        size = self.level + self.slope * time + self.bend * time**2
        return {"size": size, "mass": self.offset + self.ratio * size}


LINE = {"level": {}, "slope": {}}


def harvests(seed=0, units="abcd"):
    random = np.random.default_rng(seed)
    time = random.uniform(0, 4, 6 * len(units))
    table = pd.DataFrame({"unit": np.repeat(list(units), 6), "time": time})
    table["site"] = np.where(table.unit < "c", "north", "south")
    size = 12 + 3 * time
    return table.assign(size=random.normal(size, 1), mass=random.normal(2 * size, 1))


def line(table, parameters=LINE, **options):
    options = {"errors": {"size": "normal", "model_error": False}, "outputs": ["size"]} | options
    return pj.Problem(Trend(), table, parameters=parameters, **options)
