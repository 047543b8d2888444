"""A sampler's draws: what the data changed, how parameters go together, and whether to trust it."""

from functools import partial
from itertools import combinations

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from plantjax.results.report import words
from plantjax.results.report.drawing import COLOURS
from plantjax.results.report.parameters import MAX_ROWS
from plantjax.results.report.view import Panel, ReportTable, Section, View, spread, subset

MAX_PARAMETERS = 12
MAX_PAIRS = 6
_PAIRED = 200  # parameters among which the closest pairs are sought
_DOTS, _TRACED, _TRACE_POINTS = 500, 4, 250

_SAMPLERS = {
    "importance": "Importance sampling drew values from a proposal like the posterior, and "
    "resampled them by weight. Its draws have no order, so they are shown cut into chains.",
    "metropolis": "Metropolis chains sampled the posterior.",
    "pmmh": "Metropolis chains sampled the posterior, with a particle filter to estimate the "
    "likelihood at each step.",
    "nuts": "Chains followed the gradient of the posterior, by the No-U-Turn sampler.",
    "smc": "Separate groups of particles were tempered from the prior to the posterior. Each group "
    "is shown as a chain.",
}


def learning(view: View) -> Section | None:
    """Each parameter's prior against its posterior."""
    if view.draws is None:
        return None
    prior, posterior = _sampled(view, "prior"), _sampled(view, "posterior")
    names = spread(list(posterior), MAX_PARAMETERS)
    panels = [
        Panel(name, _unit(view, name), partial(_densities, prior[name], posterior[name]))
        for name in names
    ]
    text = (
        "The prior is what was believed before these data, and the posterior is what is believed "
        "after them. Where the two are alike, the data say little and the result is the prior's. "
        "A posterior at the edge of its prior means that the two disagree."
    )
    text += subset(len(names), len(posterior), "parameters", "draws.nc")
    return Section("What the data taught", text, panels, {"prior": "prior", "band": "posterior"})


def pairs(view: View) -> Section | None:
    """The pairs of parameters that the data find hardest to tell apart."""
    if view.draws is None or len(posterior := _sampled(view, "posterior")) < 2:
        return None
    names = spread([name for name in posterior if np.ptp(posterior[name])], _PAIRED)
    if len(names) < 2:
        return None
    correlation = np.corrcoef([posterior[name].ravel() for name in names])
    closest = sorted(combinations(range(len(names)), 2), key=lambda pair: -abs(correlation[pair]))
    panels = [
        Panel(
            f"{names[second]} against {names[first]}",
            f"correlation {words.number(correlation[first, second], 2)}",
            partial(_scatter, posterior[names[first]], posterior[names[second]]),
        )
        for first, second in closest[:MAX_PAIRS]
    ]
    text = (
        "Each dot is one draw. A tilted scatter means that a change in one parameter can be offset "
        "by the other, so use whole draws for predictions, not each credible interval on its own."
    )
    text += subset(len(panels), len(closest), "pairs", "draws.nc", "the most correlated")
    return Section("How the parameters go together", text, panels)


def traces(view: View) -> Section | None:
    """The chains, and the numbers that judge them."""
    if view.draws is None:
        return None
    posterior, free = _sampled(view, "posterior"), view.summary["parameters"]
    diagnostics = view.summary["diagnostics"]
    judged = [name for name in posterior if "ess" in free[name]]
    judged.sort(key=lambda name: min(free[name]["ess"], free[name]["ess_tail"]))
    panels = [
        Panel(name, _unit(view, name), partial(_trace, posterior[name]))
        for name in judged[: MAX_PARAMETERS // 2]
    ]
    text = (
        f"{_SAMPLERS.get(diagnostics['sampler'], '')} Well-mixed chains overlap, with no "
        "trend and no long flat stretch. R-hat compares them, and must be under 1.01. The "
        "effective sample size (ESS) is the number of independent draws that they are worth."
    )
    text += subset(len(panels), len(posterior), "parameters", "draws.nc", "the least ESS")
    rows = [
        [
            name,
            *(words.number(free[name][key], 0) for key in ("ess", "ess_tail")),
            words.number(free[name]["r_hat"], 3),
        ]
        for name in judged[:MAX_ROWS]
    ]
    headings = ["Parameter", "ESS", "ESS of the tails", "R-hat"]
    tables = [_facts(view), ReportTable(headings, rows, "Diagnostics by parameter", folded=True)]
    return Section("Can the draws be trusted?", text, panels, tables=tables)


def _facts(view: View) -> ReportTable:
    known = view.summary["diagnostics"]
    facts = {
        "Draws": f"{words.count(known['chains'], 'chain')} of {known['draws']:,}",
        "Samplers tried": ", then ".join(known.get("tried", ())),
        "Modes found": str(known["modes"]),
        "Divergences": "divergences" in known and f"{known['divergences']:,}",
        "Steps accepted": "acceptance" in known and f"{known['acceptance']:.0%}",
        "Simulations for each likelihood": known.get("simulations"),
    }
    return ReportTable([], [[name, str(fact)] for name, fact in facts.items() if fact])


def _sampled(view: View, group: str) -> dict[str, np.ndarray]:
    from plantjax.results.draws import by_name  # other reports need not import xarray

    return by_name(view.draws[group])


def _unit(view: View, name: str) -> str:
    return view.summary["parameters"][name]["unit"]


def _densities(prior: np.ndarray, posterior: np.ndarray, axes: Axes) -> None:
    low, high = np.quantile(posterior, [0.001, 0.999])
    # As much of the prior as leaves the posterior wide enough to be seen.
    ends = np.clip(np.quantile(prior, [0.005, 0.98]), 3 * low - 2 * high, 3 * high - 2 * low)
    span = min(low, ends[0]), max(high, ends[1])
    for draws, within, bins in ((posterior, (low, high), 30), (prior, span, 24)):
        counts, edges = np.histogram(draws, bins, within)
        heights, middles = counts / draws.size / np.diff(edges), (edges[1:] + edges[:-1]) / 2
        heights = np.convolve(np.pad(heights, 1, "edge"), [0.25, 0.5, 0.25], "valid")
        if draws is prior:
            axes.plot(middles, heights, color=COLOURS["soil"], linestyle="--", linewidth=1.3)
        else:
            axes.fill_between(middles, heights, color=COLOURS["band"], linewidth=0)
            axes.plot(middles, heights, color=COLOURS["leaf"])
    axes.set_ylim(0)
    axes.set_yticks([])


def _scatter(x: np.ndarray, y: np.ndarray, axes: Axes) -> None:
    shown = spread(range(x.size), _DOTS)
    look = {"markersize": 2.6, "markeredgewidth": 0, "alpha": 0.45, "color": COLOURS["leaf"]}
    axes.plot(x.ravel()[shown], y.ravel()[shown], "o", **look)  # type: ignore[arg-type]


def _trace(chains: np.ndarray, axes: Axes) -> None:
    shown = spread(range(chains.shape[1]), _TRACE_POINTS)
    # The lowest and the highest chains are the ones that would show a fault.
    for place, chain in enumerate(spread(list(np.argsort(chains.mean(1))), _TRACED)):
        colour = colormaps["viridis"](0.1 + 0.25 * place)
        axes.plot(shown, chains[chain, shown], color=colour, linewidth=0.6, alpha=0.8)
    axes.set_xlabel("draw")
