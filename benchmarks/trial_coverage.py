"""How often the 95% intervals of a fit with groupings hold the truth, in simulated beet trials."""

from collections import defaultdict
from itertools import product

import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks.harness import Row
from benchmarks.trial_cases import MEDIANS, SDS, simulated

STUDY = True


def coverage(genotypes: int, sites: int, trials: int) -> list[Row]:
    """Each trial and parameter gives the share of its intervals that cover, for all pairs."""
    shares = defaultdict(list)
    for seed in range(trials):
        trial = simulated(genotypes, sites, seed)
        result = pj.fit(trial.problem())
        shares["fits that converged"].append(result.converged)
        for (name, grouping), rows in result.effects.groupby(["parameter", "grouping"]):
            truth = rows["level"].map(trial.effects[name, grouping])
            shares[f"{grouping} effects"].append(truth.between(rows["lower"], rows["upper"]).mean())
        for name, grouping in product(MEDIANS, ["genotype", "site"]):
            effects = trial.effects[name, grouping]
            rows = pd.concat([result.compare_levels(name, grouping, at) for at in effects.index])
            truth = np.exp(rows["level"].map(effects) - rows["reference"].map(effects))
            covered = (rows["lower"] <= truth) & (truth <= rows["upper"])
            shares[f"{grouping} contrasts"].append(covered.mean())
        ends = result.summary["parameters"]
        for name, median in MEDIANS.items():
            shares["medians"].append(ends[name]["lower"] <= median <= ends[name]["upper"])
            for grouping, sd in SDS.items():
                own = ends[f"random.{name}.{grouping}.sd"]
                shares[f"{grouping} sds"].append(own["lower"] <= sd <= own["upper"])
    return [
        Row(
            f"{genotypes} genotypes in {sites} environments, {what}",
            100 * float(np.mean(own)),
            unit="%",
            note=f"± {100 * np.std(own) / np.sqrt(len(own)):.1f}, from {trials} trials",
        )
        for what, own in shares.items()
    ]


def run() -> list[Row]:
    return coverage(20, 20, 20) + coverage(20, 4, 40)
