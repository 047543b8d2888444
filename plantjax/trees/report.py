"""The report on a hidden Markov tree: its states, emissions, transitions and zones."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from plantjax.results.report import words
from plantjax.results.report.view import Cell, Panel, ReportTable, Section, View, subset
from plantjax.trees import plots

MAX_LAWS = 36
_NO_EDGE = 0.01
_EDGES = {"successor": "Along an axis (<)", "lateral": "By branching (+)"}


def tree_panels(view: View) -> list[Panel]:
    if (segments := view.rows("drawing")) is None:
        return []
    sizes, panels = view.tables["states"]["tree"].value_counts(), []
    for tree, rows in segments.groupby("tree"):
        how = "as measured" if rows["measured"].iloc[0] else "sketched"
        draw = partial(plots.tree, rows, view.summary["states"])
        panels.append(Panel(f"Tree {tree}", f"{sizes[tree]:,} vertices, {how}", draw, tall=True))
    return panels


def drawings(view: View) -> Section | None:
    """Each tree, coloured by state."""
    if not (panels := tree_panels(view)):
        return None
    summary = view.summary
    kind = "simulated" if summary["command"] == "simulate" else "most probable"
    text = (
        f"Each vertex is coloured by its {kind} state. A tree is seen from the side if its file "
        "gives coordinates. In a sketch, only the branching is true, not the lengths or angles."
    )
    text += subset(len(panels), summary["units"], "trees", "states.csv", "the largest")
    attributes, unseen = list(summary["attributes"].items())[:6], _unmeasured(view)
    rows = [
        [
            Cell(f"State {k + 1}", colour=plots.colour(k + 1)),
            Cell(f"{size:,}", f"{size / summary['vertices']:.0%}"),
            *(
                Cell("–") if (name, k + 1) in unseen else _typical(about, k)
                for name, about in attributes
            ),
        ]
        for k, size in enumerate(summary["occupancy"])
    ]
    table = ReportTable(["State", "Vertices", *(name for name, _ in attributes)], rows)
    return Section("The trees", text, panels, tables=[table])


def laws(view: View) -> Section | None:
    """Each state's distributions against the data."""
    if (table := view.rows("laws")) is None:
        return None
    unseen, by_law = _unmeasured(view), table.groupby(["attribute", "state"], sort=False)
    groups = [(key, rows) for key, rows in by_law if key not in unseen]
    panels = []
    for (name, state), rows in groups[:MAX_LAWS]:
        about = view.summary["attributes"][name]
        law = about["family"][int(str(state)) - 1] if "family" in about else about["law"]
        note = law.replace("_", " ")
        panels.append(Panel(f"{name}, state {state}", note, partial(plots.law, rows, law)))
    text = (
        "The bars count the vertices, each in proportion to its probability of being in the state. "
        "The dark marks are what the state's distribution expects. A poor match calls for another "
        "distribution, or for more states."
    )
    text += subset(len(panels), len(groups), "laws", "laws.csv", "the first")
    return Section("What each state looks like", text, panels)


def transitions(view: View) -> Section | None:
    """The transition graphs, and succession against branching."""
    summary = view.summary
    if "ruptures" not in summary or summary["states"] < 2:
        return None
    rates = {kind: rate for kind, rate in summary["ruptures"].items() if rate["edges"]}
    counts = {kind: np.sum(summary["transition_counts"][kind], axis=1) for kind in rates}
    titles = _EDGES
    if len(rates) == 2 and summary["transitions"]["successor"] == summary["transitions"]["lateral"]:
        counts = {"lateral": np.sum(list(counts.values()), axis=0)}
        titles = {"lateral": "On any edge"}
    panels, tables = [], []
    for kind, edges in counts.items():
        matrix = np.array(summary["transitions"][kind]) * (edges > _NO_EDGE)[:, None]
        draw = partial(plots.graph, matrix)
        panels.append(Panel(titles[kind], f"{edges.sum():,.0f} edges", draw, tall=True))
        tables.append(_matrix(summary, kind, titles[kind], matrix, edges))
    shares = " and ".join(f"{rate['rate']:.0%} of {kind}s" for kind, rate in rates.items())
    text = (
        "An arrow from a parent's state to its child's gives a probability of 5% or "
        "more. The figure beside a state is the probability of staying in it. A change of state is "
        f"a rupture: there is one at {shares}."
    )
    if (test := summary.get("test")) and words.known(test["p_value"]):
        probability = "p < 0.001" if test["p_value"] < 0.001 else f"p = {test['p_value']:.3f}"
        verdict = "differ" if test["p_value"] < 0.05 else "show no clear difference"
        text += (
            f" Succession and branching {verdict}: the likelihood-ratio statistic of two matrices "
            f"against one is {test['statistic']:,.1f}, on {test['degrees_of_freedom']} degrees of "
            f"freedom ({probability})."
        )
    return Section("Succession and branching", text, panels, tables=tables) if panels else None


def zones(view: View) -> Section | None:
    """The sizes of the zones, and how sure the states are."""
    if (table := view.rows("zones")) is None:
        return None
    sizes = table.groupby("state")["size"].agg(["size", "mean", "max"])
    rows: list[list[str | Cell]] = [
        [
            Cell(f"State {state}", colour=plots.colour(state)),
            f"{size:,}",
            f"{mean:,.1f}",
            f"{most:,}",
        ]
        for state, size, mean, most in sizes.itertuples()
    ]
    panels = [Panel("Zones of at least each size", "", partial(plots.zone_sizes, table))]
    text = f"A zone is a connected set of vertices in one state; there are {len(table):,}."
    if "entropy" in (states := view.tables["states"]):
        panels.append(
            Panel("Uncertainty of the states", "mean entropy", partial(plots.entropy, states))
        )
        text += (
            " Entropy measures the uncertainty of a vertex's state: 0 is certainty, and 0.69 means "
            "that two states are equally probable."
        )
    return Section(
        "Zones",
        text,
        panels,
        tables=[ReportTable(["State", "Zones", "Mean size", "Largest"], rows)],
    )


def selection(view: View) -> Section | None:
    """BIC and ICL against the number of states."""
    candidates = view.summary.get("selection") if "transitions" in view.summary else None
    if not candidates or len(candidates) < 2:
        return None
    chosen = view.summary["states"]
    rows: list[list[str | Cell]] = [
        [
            Cell(str(row["states"]), flag="kept" * (row["states"] == chosen)),
            *(words.number(row[key], 1) for key in ("log_likelihood", "bic", "icl")),
        ]
        for row in candidates
    ]
    text = (
        "BIC weighs the fit against the number of parameters, and ICL also charges for states that "
        f"are hard to tell apart. Lower is better; {view.summary['criterion'].upper()} chose."
    )
    panel = Panel("Excess over the lowest", "", partial(plots.criteria, candidates))
    return Section(
        "How many states?",
        text,
        [panel],
        tables=[ReportTable(["States", "Log-likelihood", "BIC", "ICL"], rows)],
    )


def _unmeasured(view: View) -> set[Any]:
    """The pairs of an attribute and a state for which there is not even half a measurement."""
    if (table := view.rows("laws")) is None:
        return set()
    totals = table.groupby(["attribute", "state"])["observed"].sum()
    return set(totals.index[totals < 0.5])


def _typical(about: Mapping[str, Any], state: int) -> Cell:
    if "probabilities" in about:
        probabilities = about["probabilities"][state]
        commonest = [*about["categories"], "–"][int(np.argmax(probabilities))]
        return Cell(commonest[:20], f"in {max(probabilities):.0%}")
    if "probability" in about:
        return Cell(f"{about['probability'][state]:.0%}")
    key = "median" if "median" in about else "mean"
    value = round(about[key][state], 6) if "family" in about else about[key][state]
    return Cell(words.number(float(f"{value:.3g}")), key)


def _matrix(
    summary: words.Summary, kind: str, title: str, matrix: np.ndarray, edges: np.ndarray
) -> ReportTable:
    def entry(i: int, j: int) -> Cell:
        if not matrix[i].any():
            return Cell("–")
        names = (f"{prefix}[{i + 1},{j + 1}]" for prefix in (kind, "transition"))
        sd = next(
            (summary["parameters"][n]["sd"] for n in names if n in summary["parameters"]), None
        )
        return Cell(f"{matrix[i, j]:.3f}", f"± {sd:.3f}" if words.known(sd) else "")

    states = range(len(matrix))
    rows = [
        [Cell(f"From {i + 1}"), Cell(f"{edges[i]:,.0f}"), *(entry(i, j) for j in states)]
        for i in states
    ]
    headings = ["Parent's state", "Edges", *(f"To {j + 1}" for j in states)]
    return ReportTable(headings, rows, f"{title}: probabilities", folded=len(matrix) > 6)
