"""Hidden Markov trees: whole fits, EM against its peers, and very large forests.

`python -m benchmarks.trees` prints the whole fits alone.
"""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import plantjax as pj
from benchmarks.harness import Row, agree, in_process, peak_gigabytes, warm
from plantjax.runtime.compiling import stopwatch
from plantjax.trees.decoding import decode
from plantjax.trees.em import ROUND, iterate
from plantjax.trees.starts import random_models

TREE_STATISTIC = 3.3
"""Milliseconds an iteration of OpenAlea's C++ program, which no package index offers."""
SHAPES = {"bushy": 1_000_000, "chain": 100_000, "star": 10_001}


def run() -> Iterator[Row]:
    yield from whole_fits()
    if folder := os.environ.get("PLANTJAX_REFERENCE_DATA"):
        yield fuji(Path(folder))
    yield chains()
    for shape, size in SHAPES.items():
        code = "from benchmarks.trees import large; large({!r}, {})"
        small, full = (json.loads(in_process(code.format(shape, n))[1]) for n in (size // 10, size))
        note = (
            f"{full['iteration'] / small['iteration']:.1f}× that of a tenth the size; reading "
            f"{full['read']:.1f} s, compiling {full['compile']:.1f} s, {full['memory']:.2f} GB"
        )
        yield Row(f"tree EM, {shape} of {size:,}", 1e3 * full["iteration"], unit="ms", note=note)


def whole_fits() -> Iterator[Row]:
    """Default fits: cold, as a whole process with no cache, and then once more in that process."""
    problems = {"400 simulated trees, 2 to 4 ordered states": "ordered_trees()"}
    if folder := os.environ.get("PLANTJAX_REFERENCE_DATA"):
        problems["Fuji"] = f"pj.load({str(Path(folder, 'trees/fuji.toml'))!r})"
    for name, problem in problems.items():
        seconds, printed = in_process(f"from benchmarks.trees import *; fit_twice({problem})")
        again, reached = json.loads(printed)
        note = "log-likelihood " + ", ".join(f"{value:.2f}" for value in reached)
        yield Row(f"whole tree fit, {name}, cold", seconds - again, note=note)
        yield Row(f"whole tree fit, {name}, warm", again)


def fit_twice(problem: pj.TreeProblem) -> None:
    """Print the seconds of the second fit, and its maximum for each number of states."""
    pj.fit(problem)
    began = time.perf_counter()
    selection = pj.fit(problem).summary["selection"]
    print(json.dumps([time.perf_counter() - began, [row["log_likelihood"] for row in selection]]))


def ordered_trees() -> pj.TreeProblem:
    """15,625 simulated shoots in three states, which bear fewer laterals as they age."""
    matrices = {
        "<": [[0.8, 0.2, 0], [0, 0.85, 0.15], [0, 0, 1]],
        "+": [[0.15, 0.55, 0.3], [0, 0.3, 0.7], [0, 0, 1]],
    }
    random, shoots, waiting = np.random.default_rng(11), [], [(-1, "", 0, 0)] * 400
    while waiting:
        parent, edge, state, depth = waiting.pop()
        if depth < 5:
            for borne in "<" + "+" * random.poisson(1.2 - state / 2):
                drawn = random.choice(3, p=matrices[borne][state])
                waiting.append((len(shoots), borne, drawn, depth + 1))
        shoots.append((len(shoots), parent, edge, state))
    table = pd.DataFrame(shoots, columns=["id", "parent", "edge", "state"])
    table["nodes"] = random.poisson(np.array([22, 9, 2])[table["state"]])
    mean = np.array([40, 15, 4])[table["state"]]
    table["length"] = random.normal(mean, 0.3 * mean)
    table.loc[random.random(len(table)) < 0.2, "length"] = np.nan
    attributes = {"nodes": "poisson", "length": "normal"}
    return pj.TreeProblem(table, attributes, states=[2, 3, 4], ordered=True)


def fuji(reference: Path) -> Row:
    attributes = {
        "NbInternode": {"law": "negative_binomial", "shift": 1},
        "ASNbComponents": "categorical",
    }
    inference = pj.TreeProblem(
        reference / "trees/mtg_fuji_42_47.txt", attributes, transitions="shared"
    ).inference
    model = random_models(inference, 4, 1, np.random.default_rng(0))
    (ours,) = warm(lambda: iterate(inference, model), repeats=50)
    note = "an iteration; the peer was timed on a 2.8 GHz Xeon"
    return Row("tree EM, Fuji", 1e3 * ours / ROUND, "tree_statistic", TREE_STATISTIC, 5, "ms", note)


def chains(count: int = 2_000, length: int = 10) -> Row:
    """Normal attributes, so that no two chains are alike and nothing is merged."""
    from hmmlearn.hmm import GaussianHMM

    random, vertex = np.random.default_rng(0), np.arange(count * length)
    values = random.normal(2 * random.integers(4, size=len(vertex)))
    inference = _problem(np.where(vertex % length, vertex - 1, -1), False, values).inference
    model = random_models(inference, 4, 1, random)

    def ours() -> float:
        return float(iterate(inference, model)[1][-1, 0])

    def theirs() -> float:
        peer = GaussianHMM(
            4, n_iter=ROUND, tol=-np.inf, init_params="", covars_prior=0, implementation="scaling"
        )
        peer.startprob_, peer.transmat_ = model.matrices[2, 0, :, 0], model.matrices[0, ..., 0]
        peer.means_, peer.covars_ = model.emissions[0]["mean"], model.emissions[0]["sd"] ** 2
        return peer.fit(inference.values, [length] * count).monitor_.history[-1]

    agree("the log-likelihood after a round of iterations", ours(), theirs(), 1e-5)
    mine, peer = (1e3 * seconds / ROUND for seconds in warm(ours, theirs, repeats=2))
    return Row(f"EM, {count:,} chains of {length}", mine, "hmmlearn", peer, 3, "ms", "an iteration")


def large(shape: str, size: int) -> None:
    """Print the cost of reading a forest, of EM with four states, and of labelling it."""
    random, vertex = np.random.default_rng(0), np.arange(size)
    parents = {
        "bushy": np.floor(random.random(size) * vertex),
        "chain": vertex - 1,
        "star": 0 * vertex,
    }
    parent = np.append(-1, parents[shape][1:]).astype(int)
    began = time.perf_counter()
    inference = _problem(
        parent, random.random(size) < 0.5, random.normal(2 * (vertex % 4))
    ).inference
    assert inference.nodes > size // 2
    read = time.perf_counter() - began
    with stopwatch() as timing:
        model = random_models(inference, 4, 1, random)
        (seconds,) = warm(lambda: iterate(inference, model), repeats=1)
        assert np.isfinite(decode(inference, model).log_joint)
    memory = peak_gigabytes()
    print(json.dumps({"iteration": seconds / ROUND, "read": read, "memory": memory} | timing))


def _problem(parent: np.ndarray, lateral: np.ndarray | bool, values: np.ndarray) -> pj.TreeProblem:
    edge = np.where(parent < 0, "", np.where(lateral, "+", "<"))
    table = pd.DataFrame({"id": range(len(parent)), "parent": parent, "edge": edge, "x": values})
    return pj.TreeProblem(table, {"x": "normal"})


if __name__ == "__main__":
    for row in whole_fits():
        print(f"{row.case}: {row.ours:.1f} s  {row.note}", flush=True)
