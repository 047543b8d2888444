"""`posterior` against its peers, in seconds for each 1,000 of the least effective draws.

Without the reference data, the example's beet season stands in for theirs. Stan runs if CMDSTAN
names an installation, as conda-forge's cmdstan sets it, and nutpie if PLANTJAX_NUTPIE_PYTHON names
a Python that has `nutpie[pymc]`. Each peer runs a chain on every core, with a dense metric (or the
better of nutpie's two) and a short warm-up, from a good starting point. Their time is that of
warm-up and sampling; ours also has the search for the peaks and the diagnostics.
"""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks import cases, numpyro_beet, nutpie_beet
from benchmarks.harness import CORES, Row, agree, in_process, reference_data
from plantjax.bayes.diagnostics import mixing

UNIT = "s/1000 ESS"
SEEDS = range(1, 6)
WARM_UP, DRAWS = 400, 8_000  # for each of a peer's chains, and for all of them together
BUILD = Path("results/stan")
REFERENCE = os.getenv("PLANTJAX_REFERENCE_DATA")

SOIL = {
    "initial_carbon": {"prior": "normal(16000, 2000)"},
    "decay": {"bounds": [0.001, 0.05]},
    "process_sd": {"prior": "lognormal(100, 0.7)"},
}


def run() -> list[Row]:
    rows = []
    for build, target in ((beet, 5), (lynx_hare, None))[: 2 if REFERENCE else 1]:
        name, problem = build.__name__, build()
        cost, fit = ours(problem)
        peers = {"Stan": stan(name, problem, fit)} if "CMDSTAN" in os.environ else {}
        if build is beet:
            peers["NumPyro"] = numpyro(problem, fit)
            if python := os.getenv("PLANTJAX_NUTPIE_PYTHON"):
                peers["nutpie"] = nutpie(python, problem, fit)
        code = f"from benchmarks.posterior import *; pj.fit({name}(), 'posterior')"
        note = f"whole process, cold: {in_process(code)[0]:.1f} s"
        rows += [
            Row(f"posterior, {name}", cost, peer, theirs, target, UNIT, note)
            for peer, theirs in peers.items()
        ] or [Row(f"posterior, {name}", cost, unit=UNIT, note=note)]
    soil = pj.Problem(
        "soil_carbon",
        "configs/soil_carbon/observations.csv",
        parameters=SOIL,
        errors={"carbon": {"law": "normal", "sd": {"prior": "lognormal(300, 0.7)"}}},
    )
    return [*rows, Row("posterior, stochastic soil carbon", ours(soil)[0], unit=UNIT)]


def config(name: str) -> Path:
    return reference_data() / name / "posterior.toml"


def lynx_hare() -> pj.Problem:
    return pj.load(config("lynx_hare"))


def beet() -> pj.Problem:
    if REFERENCE:
        return pj.load(config("beet"))
    laws = zip(numpyro_beet.MEDIANS, numpyro_beet.SPREADS, strict=True)
    priors = [{"prior": f"lognormal({median}, {spread})"} for median, spread in laws]
    observations, weather = cases.season("beet")
    return pj.Problem(
        "lnas",
        observations.dropna().reset_index(),
        weather.reset_index(),
        parameters=dict(zip(cases.BEET, priors, strict=False)),
        errors={output: {"law": "lognormal", "sd": priors[-1]} for output in cases.ERRORS["beet"]},
    )


def ours(problem: pj.Problem, ess: int | None = None) -> tuple[float, pj.Result]:
    """The median cost over the seeds, by the clock on the wall."""
    costs = []
    for seed in (0, *SEEDS):
        began = time.perf_counter()
        fit = pj.fit(problem, "posterior", seed=seed, ess=ess)
        seconds = time.perf_counter() - began
        costs.append(1000 * seconds / min(row["ess"] for row in fit.summary["parameters"].values()))
    return float(np.median(costs[1:])), fit


def cost_of(draws: np.ndarray, seconds: float, fit: pj.Result) -> float:
    """A peer's cost, by the same bulk ESS, once its answer is known to be ours."""
    for row, mean in zip(fit.estimates.itertuples(), draws.mean((0, 1)), strict=True):
        agree(row.parameter, row.estimate, mean, 0.15 * row.sd)
    return 1000 * seconds / mixing(draws).ess.min()


def inputs(problem: pj.Problem) -> dict[str, object]:
    """The data, as the peers' models take them."""
    table = problem.observations.pivot(index="time", columns="output", values="value")
    data = {name: table[name].tolist() for name in table}
    if "prey" in data:
        return data | {"years": len(table)}
    days = int(table.index.max())
    weather = {
        name: np.asarray(row)[0, :days] for name, row in problem.inference.dataset.weather.items()
    }
    return data | {
        "days": days,
        "harvests": len(table),
        "day": (table.index + 1).astype(int).tolist(),
        "radiation": weather["radiation"].tolist(),
        "thermal_time": np.cumsum([0, *weather["tmean"].clip(0)]).tolist(),
    }


def compiled(name: str) -> Path:
    program = (BUILD / name).absolute()
    if not program.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(__file__).parent / "stan" / f"{name}.stan", BUILD)
        flags = ["STANCFLAGS=--O1", "STAN_NO_RANGE_CHECKS=true", "CXXFLAGS_OPTIM=-march=native"]
        subprocess.run(["make", "-s", "-C", os.environ["CMDSTAN"], *flags, program], check=True)
    return program


def stan(name: str, problem: pj.Problem, fit: pj.Result) -> float:
    program, costs = compiled(name), []
    start = {key: value for key, value in fit.values.items() if not key.startswith("error.")}
    start["error_sd"] = [value for key, value in fit.values.items() if key not in start]
    (BUILD / "data.json").write_text(json.dumps(inputs(problem)))
    (BUILD / "start.json").write_text(json.dumps(start))
    for seed in SEEDS:
        words = (
            f"sample num_warmup={WARM_UP} num_samples={DRAWS // CORES} algorithm=hmc "
            f"metric=dense_e data file=data.json init=start.json random seed={seed} output"
        ).split()
        began, silent = time.perf_counter(), dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        running = [
            subprocess.Popen([program, f"id={i + 1}", *words, f"file={i}.csv"], cwd=BUILD, **silent)
            for i in range(CORES)
        ]
        if any([chain.wait() for chain in running]):  # noqa: C419
            raise SystemExit(f"Stan failed on {name}")
        seconds = time.perf_counter() - began
        tables = [pd.read_csv(BUILD / f"{i}.csv", comment="#").iloc[:, 7:] for i in range(CORES)]
        costs.append(cost_of(np.array(tables), seconds, fit))
    return float(np.median(costs))


def numpyro(
    problem: pj.Problem, fit: pj.Result, vectorised: int | None = None, draws: int = DRAWS
) -> float:
    """In a process of its own: a chain on each core, or so many `vectorised` on one device."""
    BUILD.mkdir(parents=True, exist_ok=True)
    job = inputs(problem), list(fit.values.values()), vectorised or CORES, WARM_UP, draws
    code = f"from benchmarks.numpyro_beet import main; main(*{job!r}, {str(BUILD)!r})"
    on_cores = {"JAX_NUM_CPU_DEVICES": str(CORES), "JAX_PLATFORMS": "cpu"}
    in_process(code, **({} if vectorised else on_cores))
    return _saved_cost("numpyro", fit)


def nutpie(python: str, problem: pj.Problem, fit: pj.Result) -> float:
    BUILD.mkdir(parents=True, exist_ok=True)
    priors = numpyro_beet.MEDIANS.tolist(), numpyro_beet.SPREADS.tolist()
    job = inputs(problem), list(fit.values.values()), CORES, WARM_UP, DRAWS, str(BUILD), priors
    code = f"from benchmarks.nutpie_beet import main; main(*{job!r})"
    subprocess.run([python, "-c", code], check=True)
    return min(_saved_cost(f"nutpie_{name}", fit) for name in nutpie_beet.ADAPTATIONS)


def _saved_cost(peer: str, fit: pj.Result) -> float:
    saved = np.load(BUILD / f"{peer}.npz")
    runs = zip(saved["draws"], saved["seconds"], strict=True)
    return float(np.median([cost_of(draws, seconds, fit) for draws, seconds in runs]))
