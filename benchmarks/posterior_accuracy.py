"""Every sampler against reference posteriors, over many seeds; and GreenLab against its `mle`.

The beet's reference is from Stan and NumPyro, and that of lynx and hare is posteriordb's.
"""

import tomllib
from pathlib import Path

import plantjax as pj
from benchmarks.harness import Row, reference_data

STUDY = True
SEEDS = {"posterior": 100, "smc": 5, "nuts": 5, "metropolis": 5}

REFERENCES = {
    "beet": {
        "rue": (2.653, 0.249),
        "leaf_mass_per_area": (70.2, 8.2),
        "emergence": (342.8, 17.7),
        "leaf_share_end": (0.187, 0.052),
        "allocation_median": (877, 66),
        "allocation_spread": (0.319, 0.082),
        "error.leaf.sd": (0.217, None),
        "error.root.sd": (0.289, None),
        "error.lai.sd": (0.375, None),
    },
    "lynx_hare": {
        "prey_growth": (0.547, 0.063),
        "predation": (0.0278, 0.0042),
        "predator_death": (0.800, 0.089),
        "conversion": (0.0241, 0.0035),
        "initial_prey": (34.04, 2.9),
        "initial_predator": (5.94, 0.53),
        "error.prey.sd": (0.248, None),
        "error.predator.sd": (0.251, None),
    },
}
WIDE_PRIORS = {
    "efficiency": {"prior": "lognormal(0.005, 1)"},
    "ground_area": {"prior": "lognormal(1000, 1)"},
    "root_sink": {"prior": "lognormal(300, 1.5)"},
    "blade_a": {"bounds": [1, 10]},
    "root_a": {"bounds": [1, 10]},
}


def worst_miss(fit: pj.Result, name: str) -> float:
    """The largest error of a mean or an sd, in posterior sds."""
    misses = []
    for parameter, (mean, sd) in REFERENCES[name].items():
        row = fit.summary["parameters"][parameter]
        sd = sd or row["sd"]
        misses += [abs(row["estimate"] - mean) / sd, abs(row["sd"] - sd) / sd]
    return max(misses)


def run() -> list[Row]:
    folder = reference_data()
    rows = []
    for name in REFERENCES:
        problem = pj.load(folder / name / "posterior.toml")
        for method, seeds in SEEDS.items():
            fits = (pj.fit(problem, method, seed=seed) for seed in range(seeds))
            misses, passed = zip(*((worst_miss(f, name), f.converged) for f in fits), strict=True)
            note = f"{sum(passed)} of {seeds} seeds passed their diagnostics"
            rows.append(Row(f"{method}, {name}", max(misses), unit="worst miss, sd", note=note))
    return [*rows, greenlab(folder / "greenlab")]


def greenlab(folder: Path) -> Row:
    config = tomllib.loads((folder / "mle.toml").read_text())
    error = {"law": "normal", "sd": {"prior": "lognormal(1, 2)"}}
    problem = pj.Problem(
        "greenlab",
        folder / "beet.csv",
        settings={"organs": str(folder / "organs.csv")},
        parameters=config["parameters"] | WIDE_PRIORS,
        errors=dict.fromkeys(config["errors"], error),
    )
    fit, peak = pj.fit(problem, "posterior", seed=1), pj.fit(pj.load(folder / "mle.toml")).values
    rows = fit.summary["parameters"]
    gap = max(abs(row["estimate"] - peak[name]) / row["sd"] for name, row in rows.items())
    inside = sum(row["lower"] < peak[name] < row["upper"] for name, row in rows.items())
    note = f"converged: {fit.converged}; {inside} of {len(rows)} intervals hold the mle"
    return Row("posterior, greenlab", gap, unit="from the mle, sd", note=note)
