"""How often the 95% intervals of a fit with groupings hold the truth, in simulated beet trials."""

from collections import defaultdict

import numpy as np

import plantjax as pj
from benchmarks.harness import Row
from benchmarks.trial_cases import MEDIANS, SDS, simulated

STUDY = True


def coverage(genotypes: int, sites: int, trials: int) -> list[Row]:
    """Each trial and parameter gives the share of its intervals that cover."""
    shares = defaultdict(list)
    for seed in range(trials):
        trial = simulated(genotypes, sites, seed)
        result = pj.fit(trial.problem())
        shares["fits that converged"].append(result.converged)
        for (name, grouping), rows in result.effects.groupby(["parameter", "grouping"]):
            truth = rows["level"].map(trial.effects[name, grouping])
            shares[f"{grouping} effects"].append(truth.between(rows["lower"], rows["upper"]).mean())
        for (name, grouping), rows in result.effect_contrasts.groupby(["parameter", "grouping"]):
            effects = trial.effects[name, grouping]
            truth = np.exp(rows["level"].map(effects) - rows["reference"].map(effects))
            covered = truth.between(rows["lower"], rows["upper"]).mean()
            shares[f"{grouping} contrasts"].append(covered)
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
    return coverage(20, 4, 100) + coverage(20, 20, 100)
