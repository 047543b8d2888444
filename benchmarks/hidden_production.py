"""GreenLab and the two EMs: their cost, and how near they end to `mle`.

The field data are fitted too if PLANTJAX_REFERENCE_DATA names their folder.
"""

import os
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks.cases import CONFIGS
from benchmarks.harness import Row, agree, in_process, warm
from plantjax.estimation.em.expectation import SmcSampler

PLANT = CONFIGS / "greenlab_beet/config.toml"
EMS = ("smc-em", "mcmc-em")
_COLD = """
import plantjax as pj
from benchmarks.harness import peak_gigabytes
assert pj.fit(pj.load({config!r}), {method!r}).converged
print(peak_gigabytes())
"""


def simulated_lnas() -> Any:
    """14 harvests of a noisy season, to be fitted from a poor start."""
    season = {"weather": CONFIGS / "beet/weather.csv", "start": "1994-04-18"}
    design = pd.DataFrame({"time": np.arange(30, 161, 10), "leaf": 1.0, "root": 1.0, "lai": 1.0})
    noise = {"production_sd": 0.4, "allocation_sd": 0.2}
    errors = {output: {"law": "lognormal", "sd": 0.03} for output in ("leaf", "root", "lai")}
    truth = pj.Problem("lnas", design, parameters=noise, errors=errors, **season)
    rows = pj.simulate(truth, runs=1, seed=1).observations
    starts = {"rue": 2, "leaf_mass_per_area": 60, "leaf_share_start": 0.7, "leaf_share_end": 0.3}
    starts |= {"allocation_median": 600, "production_sd": 0.05}
    free = noise | {name: {"start": start} for name, start in starts.items()}
    return pj.Problem(
        "lnas", rows, parameters=free, errors=dict.fromkeys(errors, "lognormal"), **season
    )


def field_beet(folder: Path, **more: Any) -> Any:
    config = tomllib.loads((folder / "greenlab/mle.toml").read_text("utf-8"))
    return pj.Problem(
        "greenlab",
        folder / "greenlab/beet.csv",
        settings={"organs": str(folder / "greenlab/organs.csv")},
        parameters=config["parameters"] | more,
        errors=config["errors"],
    )


def field_maize(folder: Path) -> Any:
    """Five types of organ, from GreenScilab's values. The one cob and tassel keep their shapes."""
    starts = {"efficiency": 0.03, "ground_area": 3600, "blade_a": 1.4, "sheath_a": 1.9}
    starts |= {"sheath_sink": 0.68, "internode_sink": 2.56, "cob_sink": 465, "tassel_sink": 4.9}
    starts |= {"internode_a": 3.3}
    fixed = {"extinction": 1, "blade_mass_per_area": 0.025, "blade_lifespan": 12, "seed_mass": 0.15}
    fixed |= {"blade_sink": 1, "blade_b": 2.29, "sheath_b": 2.57, "internode_b": 1.22}
    fixed |= {"cob_a": 6.6, "cob_b": 2.65, "tassel_a": 1, "tassel_b": 1}
    errors = dict.fromkeys(["blade", "sheath", "internode"], "normal")
    errors |= dict.fromkeys(["cob", "tassel"], {"same_as": "internode"})  # noqa: RUF024
    return pj.Problem(
        "greenlab",
        folder / "greenlab/maize.csv",
        settings={"organs": str(folder / "greenlab/maize_organs.csv")},
        parameters=fixed | {name: {"start": start} for name, start in starts.items()},
        errors=errors | {"correlated": [["blade", "sheath"]]},
    )


def distance(fit: Any, reference: Any) -> float:
    """The largest gap between two fits' estimates, in the reference's standard errors."""
    gaps = fit.estimates["estimate"] - reference.estimates["estimate"]
    return float((gaps.abs() / reference.estimates["sd"]).max(skipna=False))


def e_step(name: str, problem: Any, particles: int = 4096, batches: int = 8) -> Row:
    inference = problem.inference
    sampler = SmcSampler(inference, 1, particles)
    ours, theirs = warm(
        lambda: sampler(inference.space.start, batches),
        lambda: [pj.filter(problem, particles=particles, seed=seed) for seed in range(batches)],
    )
    return Row(f"{name}: particle E-step", ours, "our bootstrap filter", theirs, target=0.5)


def against_mle(name: str, problem: Any) -> list[Row]:
    reference = pj.fit(problem, "mle")
    rows = [described(name, reference), e_step(name, problem.starting_from(reference.values))]
    for method in EMS:
        fit = pj.fit(problem, method)
        gap = distance(fit, reference)
        agree(f"{name}, {method}: standard errors from mle", gap, 0, 0.5)
        rows.append(described(name, fit, f"{gap:.2f} standard errors from mle"))
    return rows


def described(name: str, fit: Any, note: str = "") -> Row:
    note = note or ", ".join(f"{key} {value:.4g}" for key, value in fit.values.items())
    scores = f"log-likelihood {fit.log_likelihood:.2f}, AICc {fit.aicc:.1f}"
    return Row(f"{name}: {fit.method}", fit.timing["run"], note=f"{scores}; {note}")


def cold(method: str) -> Row:
    seconds, gigabytes = in_process(_COLD.format(config=str(PLANT), method=method))
    return Row(f"45 ranks: {method}, cold process", seconds, note=f"{float(gigabytes):.2f} GB")


def field(folder: Path) -> list[Row]:
    plain, noisy = field_beet(folder), field_beet(folder, production_sd={})
    fits = [(plain, "gls"), (plain, "mle"), *((noisy, method) for method in ("mle", *EMS))]
    rows = [described("field beet", pj.fit(*call)) for call in fits]
    return [*rows, described("field maize", pj.fit(field_maize(folder)))]


def run() -> list[Row]:
    rows = [*against_mle("45 ranks", pj.load(PLANT)), *map(cold, EMS)]
    rows += against_mle("lnas", simulated_lnas())
    folder = os.environ.get("PLANTJAX_REFERENCE_DATA")
    return rows + (field(Path(folder)) if folder else [])
