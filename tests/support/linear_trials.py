"""Simulated trials of a straight line, and their exact likelihood as one dense normal density."""

from itertools import combinations, product

import numpy as np
import pandas as pd
from scipy.stats import multivariate_normal

import plantjax as pj


class TrialLine(pj.Curve):
    level: float = pj.parameter(40.0)
    slope: float = pj.parameter(1.0)

    def outputs(self, time):
        return {"y": self.level + self.slope * time}


# For each design: the sds by parameter and grouping, the share of rows kept, and the dates.
DESIGNS = {
    "balanced": ({"level": {"genotype": 3, "site": 4, "genotype:site": 1.5}}, 1, [0, 4]),
    "unbalanced": (
        {"level": {"genotype": 3, "site": 4, "genotype:site": 1.5, "site:block": 1.5}},
        0.6,
        [0, 4],
    ),
    "nested": ({"level": {"site": 4, "site:block": 2, "unit": 1.5}}, 0.8, [0, 2, 4]),
    "correlated": (
        {"level": {"genotype": 3, "site": 4, "unit": 1}, "slope": {"genotype": 0.5, "site": 0.4}},
        0.8,
        [0, 2, 4],
    ),
}


def labels(rows, grouping):
    return rows[grouping.split(":")].agg(":".join, axis=1).to_numpy()


def rows_of(design, seed=0, genotypes=12, sites=6, blocks=2, sds=None):
    own, kept, times = DESIGNS[design]
    random = np.random.default_rng(seed)
    cells = product(range(genotypes), range(sites), range(blocks), times)
    rows = pd.DataFrame(
        [(f"g{g}s{s}b{b}", f"g{g:02}", f"s{s}", f"b{b}", time) for g, s, b, time in cells],
        columns=["unit", "genotype", "site", "block", "time"],
    )
    rows["y"] = 50 + 2 * rows["time"] + random.normal(0, 1, len(rows))
    for parameter, by in (sds or own).items():
        for grouping, sd in by.items():
            levels, level = np.unique(labels(rows, grouping), return_inverse=True)
            effects = random.normal(0, sd, len(levels))[level]
            rows["y"] += effects * (rows["time"] if parameter == "slope" else 1)
    return rows[random.random(len(rows)) < kept].round(3).reset_index(drop=True)


def problem_of(design, rows=None, parameters=None, **options):
    own = {
        name: {"random": {"law": "normal", "by": list(by)}}
        for name, by in DESIGNS[design][0].items()
    }
    if design == "correlated":
        options.setdefault("random", {"correlated": [["level", "slope"]]})
    options.setdefault("errors", {"y": "normal", "model_error": False})
    return pj.Problem(
        TrialLine(),
        rows_of(design) if rows is None else rows,
        parameters={"slope": {}} | own | (parameters or {}),
        **options,
    )


def dense(design, rows, values):
    """The effects' labels, their design matrix and covariance, and the data's covariance."""
    names, columns, sds = [], [], []
    for parameter, by in DESIGNS[design][0].items():
        for grouping in by:
            own = labels(rows, grouping)
            for level in np.unique(own):
                names.append((parameter, grouping, level))
                columns.append((own == level) * (rows["time"] if parameter == "slope" else 1.0))
                sds.append(values[f"random.{parameter}.{grouping}.sd".replace(".unit", "")])
    prior = np.diag(np.square(sds))
    for (i, first), (j, second) in combinations(enumerate(names), 2):
        if first[1:] == second[1:]:
            correlation = values.get(f"random.level.slope.{first[1]}.correlation", 0)
            prior[i, j] = prior[j, i] = correlation * sds[i] * sds[j]
    design_matrix = np.column_stack(columns)
    total = design_matrix @ prior @ design_matrix.T + values["error.y.sd"] ** 2 * np.eye(len(rows))
    return names, design_matrix, prior, total


def exact(design, rows, values):
    mean = values["level"] + values["slope"] * rows["time"]
    return multivariate_normal.logpdf(rows["y"], mean, dense(design, rows, values)[3])
