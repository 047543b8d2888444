"""Eight heights near a straight line, and the problem of fitting it."""

import numpy as np
import pandas as pd

import plantjax as pj

TIMES = np.arange(1, 9)
LINE = pd.DataFrame({"time": TIMES, "height": [2.9, 5.3, 6.6, 9.4, 10.5, 13.6, 14.7, 17.1]})


class Line(pj.Curve):
    base: float = pj.parameter(1.0)
    slope: float = pj.parameter(2.0)

    def outputs(self, time):
        return {"height": self.base + self.slope * time}


def line():
    return pj.Problem(
        Line(), LINE, parameters={"base": {}, "slope": {}}, errors={"height": "normal"}
    )
