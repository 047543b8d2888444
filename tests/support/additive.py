"""A trial whose model is a sum of effects, so that least squares gives exact answers."""

import itertools

import numpy as np
import pandas as pd
from scipy import stats

import plantjax as pj

SD = 0.4
TIMES = (1, 3, 6)


class Additive(pj.Model):
    environment: float = pj.parameter(10.0, unit="t/ha")
    variety: float = pj.parameter(1.0, unit="t/ha")
    rate: float = pj.parameter(1.0)
    noise: float = pj.parameter(0.0, bounds=(0, None))

    def initial(self, draw):
        return {"mass": self.environment + self.variety}

    def step(self, state, weather, draw):
        return {"mass": draw.normal("gain", state["mass"] + self.rate, self.noise)}

    def outputs(self, state):
        return {"mass": state["mass"]}


def trial(sites=("north", "south"), years=(2020, 2021), genotypes="ABC", seed=0, noise=0.0):
    """Every genotype in every site and year."""
    random = np.random.default_rng(seed)
    environments = {pair: random.normal(10, 2) for pair in itertools.product(sites, years)}
    varieties = {genotype: random.normal(0, 1) for genotype in genotypes}
    rows = []
    for (site, year), genotype in itertools.product(environments, genotypes):
        labels = {"site": site, "year": year, "genotype": genotype}
        walk = random.normal(0, noise, max(TIMES)).cumsum()
        for time in TIMES:
            mean = environments[site, year] + varieties[genotype] + 0.7 * time + walk[time - 1]
            mass = random.normal(mean, SD)
            rows.append({"unit": f"{site}-{year}-{genotype}", **labels, "time": time, "mass": mass})
    return pd.DataFrame(rows)


class LeastSquares:
    """Of `environment` by site and year, `variety` by genotype, and `rate`."""

    def __init__(self, rows, fixed, sd=None, noise=0.0):
        environment = "environment[" + rows["site"] + ":" + rows["year"].astype(str) + "]"
        parts = pd.get_dummies(environment), pd.get_dummies("variety[" + rows["genotype"] + "]")
        design = pd.concat([*parts, rows["time"].rename("rate")], axis=1).astype(float)
        observed = rows["mass"] - design[list(fixed)] @ pd.Series(fixed)
        design = design.drop(columns=list(fixed))
        same_unit = rows["unit"].to_numpy()[:, None] == rows["unit"].to_numpy()
        walk = same_unit * np.minimum.outer(*[rows["time"].to_numpy()] * 2) * noise**2
        weights = np.linalg.inv(walk + (sd or 1) ** 2 * np.eye(len(rows)))
        matrix = design.to_numpy()
        covariance = np.linalg.inv(matrix.T @ weights @ matrix)
        self.values = pd.Series(covariance @ matrix.T @ weights @ observed, design.columns)
        self.degrees = 1e9 if sd else len(rows) - len(self.values)
        if not sd:
            covariance *= ((observed - design @ self.values) ** 2).sum() / self.degrees
        self.covariance = pd.DataFrame(covariance, design.columns, design.columns)
        self.fixed = fixed

    def contrast(self, level, reference):
        """The estimate, the ends of its interval, and the p-value."""
        weights = pd.Series({level: 1, reference: -1}).reindex(self.values.index, fill_value=0)
        estimate = weights @ self.values - self.fixed.get(reference, 0)
        sd = np.sqrt(weights @ self.covariance @ weights)
        margin = stats.t.ppf(0.975, self.degrees) * sd
        p_value = 2 * stats.t.sf(abs(estimate) / sd, self.degrees)
        return estimate, estimate - margin, estimate + margin, p_value
