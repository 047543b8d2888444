"""A result's summary in plain words, for the page, the terminal and `repr` alike."""

import math
import statistics
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from plantjax import methods
from plantjax.core.exceptions import count as count
from plantjax.core.exceptions import listed
from plantjax.core.parameter_ids import ParameterId

Summary = Mapping[str, Any]

_COMMANDS = {"fit": "Fit", "filter": "Filter", "simulate": "Simulation"}
_COMMANDS |= {"forecast": "Forecast", "compare": "Comparison", "sensitivity": "Sensitivity"}
_LISTED_ESTIMATES = 20


class Verdict(NamedTuple):
    tone: Literal["good", "caution", "failed"]
    headline: str
    advice: str


class Estimate(NamedTuple):
    """One parameter, rounded to the digits that its interval supports."""

    name: str
    value: str
    interval: str
    unit: str
    meaning: str
    flag: str  # its status, unless that is the ordinary one


def known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def plain_percent(share: float | None) -> str:
    return f"{share:.0%}" if known(share) else "–"


def percent(share: float) -> str:
    """For a chance, which is 0% or 100% only if it is certain."""
    if not known(share):
        return "–"
    return "under 1%" if 0 < share < 0.005 else "over 99%" if 0.995 < share < 1 else f"{share:.0%}"


def event_moment(time: float, date: Any) -> str:
    """The date of an event, or its time if there is no calendar."""
    if not known(time):
        return "not reached"
    return f"{date:%Y-%m-%d}" if date == date else f"time {number(time, 1)}"


def on_or_at(moment: Any) -> str:
    """A date or a time, with its preposition."""
    return f"on {moment:%Y-%m-%d}" if hasattr(moment, "year") else f"at time {number(moment)}"


def event_interval(row: Any) -> str:
    """The 95% interval in a row of the table `events`."""
    if not known(row.time_lower):
        return "after the end"
    last = (
        event_moment(row.time_upper, row.date_upper) if known(row.time_upper) else "after the end"
    )
    return f"{event_moment(row.time_lower, row.date_lower)} to {last}"


def number(value: Any, decimals: int | None = None) -> str:
    """A number to these decimals, or else to four digits. A missing one is a dash."""
    if value is None or math.isnan(value):
        return "–"
    if math.isinf(value):
        return "∞" if value > 0 else "−∞"
    if decimals is None and 1000 <= abs(value) < 1e9:
        decimals = 0
    plain = decimals is not None and decimals <= 6 and abs(value) < 1e9
    return (f"{value:z,.{decimals}f}" if plain else f"{value:z.4g}").replace("-", "−")


def digits(value: Any) -> str:
    """A score, to three digits."""
    return number(float(f"{value:.3g}"))


def title(summary: Summary) -> str:
    command = _COMMANDS.get(summary["command"], summary["command"])
    return summary.get("title") or f"{command} of {summary['model']}"


def subtitle(summary: Summary) -> str:
    """The method, the kind of model and the amount of data."""
    method = summary["method"] if summary["command"] != "simulate" else ""
    if "vertices" in summary:
        sizes = f"{summary['vertices']:,} vertices · {count(summary['units'], 'tree')}"
        algorithm = "Viterbi's algorithm" if method == "viterbi" else methods.title(method)
        return f"{algorithm} · {sizes}" if method else sizes
    sampler = summary["diagnostics"].get("sampler")
    parts = [
        f"posterior by {methods.title(sampler)}" if sampler else methods.title(method),
        "stochastic model" if summary["stochastic"] else "deterministic model",
        summary["observations"] and count(summary["observations"], "observation"),
        count(summary["units"], "unit"),
        f"each {summary['each']} on its own" if "each" in summary else "",
    ]
    return " · ".join(filter(None, parts))


def verdict(summary: Summary) -> Verdict:
    """Whether the result can be used."""
    command, warnings = summary["command"], summary["warnings"]
    sound, lost = (summary["diagnostics"].get(key) for key in ("usable", "unusable"))
    if sound and lost:
        holder = "map" if "maps" in summary else "table"
        advice = f"The status {holder} says which. The other {sound:,} are not affected."
        return Verdict("failed", f"{lost:,} of {sound + lost:,} {command}s failed.", advice)
    if not summary["converged"]:
        failure = {"fit": "The fit did not converge.", "filter": "The filter lost the data."}
        headline = failure.get(command, "The run failed.")
        return Verdict("failed", headline, "Do not rely on these numbers.")
    if poor := summary.get("no_better_than_mean"):
        headline = f"A simple mean does better than the model for {listed(poor)}."
        return Verdict("caution", headline, "The model adds nothing to those predictions.")
    success = {
        "evaluate": "The predictions were scored",
        "fit": "The fit converged",
        "forecast": "The forecast is complete",
        "compare": "The comparison is complete",
        "filter": "The filter followed the data to the end",
        "sensitivity": "The analysis is complete",
    }
    headline = success.get(command, "The simulation is complete")
    estimates = summary["parameters"] or "maps" in summary if command == "fit" else True
    if not (estimates or "effective_weights" in summary["diagnostics"]):
        headline = "The model was scored with every parameter fixed"
    if command == "filter" and "vertices" in summary:
        headline = "The trees are labelled"
    if warnings:
        headline += f", with {count(len(warnings), 'warning')}."
        return Verdict("caution", headline, "Read on before you use the results.")
    return Verdict("good", f"{headline}.", "Its checks raised no warning.")


def log_likelihood(summary: Summary) -> str:
    """The log-likelihood, with its Monte Carlo error if it has one."""
    value, error = summary.get("log_likelihood"), summary.get("log_likelihood_se")
    if not (known(value) and known(error) and error):
        return number(value, 2)
    decimals = 2 if error >= 0.005 else 3
    return f"{number(value, decimals)} ± {number(error, decimals)}"


def scores(summary: Summary) -> dict[str, str]:
    """Those of the log-likelihood, AICc and BIC that this result has."""
    unscored = summary["command"] in ("forecast", "compare", "simulate", "sensitivity", "evaluate")
    if "sampler" in (said := summary["diagnostics"]):
        checks = {"least ESS": number(said["least_ess"], 0), "R-hat": number(said["r_hat"], 3)}
        if "log_evidence" in said:
            evidence = {key.replace("evidence", "likelihood"): said[key] for key in said}
            checks["log evidence"] = log_likelihood(evidence)
        return checks
    found = {} if unscored else {"log-likelihood": log_likelihood(summary)}
    criteria = {"AICc": summary.get("aicc"), "BIC": summary.get("bic")}
    return found | {name: number(value, 1) for name, value in criteria.items() if known(value)}


def score_row(row: Mapping[Any, Any], named: bool) -> dict[str, str]:
    """A row of an evaluation's scores, by heading. If `named`, it says whose they are."""
    keys = {key: row[key] for key in ("output", "unit", "config" if named else "") if key in row}
    return keys | {
        "count": f"{row['count']:,}",
        "bias": number(row["bias"]),
        "RMSE": number(row["rmse"]),
        "relative RMSE": plain_percent(row["relative_rmse"]),
        "efficiency": number(row["efficiency"], 2),
        "coverage": plain_percent(row["coverage"]),
    }


def score_rows(summary: Summary) -> list[dict[str, str]]:
    return [score_row(row, len(summary["configs"]) > 1) for row in summary.get("scores", ())]


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.1 else f"{seconds:,.{int(seconds < 1) + 1}f} s"


def timing(summary: Summary) -> str:
    spent = summary["timing"]
    return f"{duration(spent['run'])} to run, {duration(spent['compile'])} to compile"


def interval_kind(summary: Summary) -> Literal["confidence", "credible"]:
    """Which intervals the estimates have: those of a posterior are credible ones."""
    sampled = any("ess" in row for row in summary["parameters"].values())
    return "credible" if sampled or summary["command"] in ("filter", "forecast") else "confidence"


def estimate(name: str, row: Mapping[str, Any]) -> Estimate:
    lower, upper = row["lower"], row["upper"]
    decimals = None
    if known(lower) and known(upper) and upper > lower:
        # Two digits of the margin, or of the estimate if a wide margin would round it to nothing.
        finest = min((upper - lower) / 2, abs(row["estimate"] or math.inf))
        decimals = max(0, 1 - math.floor(math.log10(finest)))
    ends = number(lower, decimals), number(upper, decimals)
    return Estimate(
        name,
        number(row["estimate"], decimals),
        "–" if ends == ("–", "–") else " to ".join(ends),
        row["unit"],
        row["doc"],
        "" if row["status"] == "estimated" else row["status"],
    )


def rounded(value: float, lower: float, upper: float) -> Estimate:
    """The same for a number that has no name."""
    row = {"estimate": value, "lower": lower, "upper": upper}
    return estimate("", row | {"unit": "", "doc": "", "status": ""})


def interval_heading(summary: Summary) -> str:
    return f"95% {interval_kind(summary)} interval"


def first_estimates(summary: Summary) -> tuple[list[Estimate], str]:
    """As many estimates as suit a screen, and a line on the rest if there are more."""
    rows = list(summary["parameters"].items())
    rest = len(rows) - _LISTED_ESTIMATES
    if rest > 0 and "each" in summary:
        return (
            [],
            f"The {len(rows):,} estimates, by {summary['each']}, are in the table of estimates",
        )
    shown = [estimate(name, row) for name, row in rows[:_LISTED_ESTIMATES]]
    return shown, f"… and {rest:,} more in the table of estimates" if rest > 0 else ""


def highlights(summary: Summary) -> list[str]:
    """The result's own sentences or, for many groups, how each parameter's estimates differ."""
    if "each" not in summary or "highlights" in summary:
        return summary.get("highlights", [])
    found: dict[tuple[str, str], list[float]] = {}
    for name, row in summary["parameters"].items():
        if known(row["estimate"]):
            parameter = ParameterId.parse(name).parameter
            found.setdefault((parameter, row["unit"]), []).append(row["estimate"])
    sentences = []
    for (name, unit), values in found.items():
        values, tail = sorted(values), len(values) // 40
        middle = f"{number(statistics.median(values))} {unit}".strip()
        which = f"{'95% of ' * bool(tail)}the {count(len(values), 'estimate')}"
        ends = f"{number(values[tail])} to {number(values[-1 - tail])}"
        sentences.append(f"{name}: median {middle}; {which}: {ends}.")
    return sentences


def plain_summary(summary: Summary) -> str:
    """The whole summary as a few lines of text."""
    shown, rest = first_estimates(summary)
    width = max((len(row.name) for row in shown), default=0)
    lines = [
        f"{title(summary)}: {subtitle(summary)}",
        verdict(summary).headline,
        ", ".join(f"{name} {value}" for name, value in scores(summary).items()),
        *(
            f"  {row.name:{width}} {row.value:>10}  ({row.interval}) {row.unit} {row.flag}".rstrip()
            for row in shown
        ),
        rest,
        *highlights(summary),
        *("  " + ", ".join(map(" ".join, row.items())) for row in score_rows(summary)),
        *(f"warning: {warning}" for warning in summary["warnings"]),
    ]
    return "\n".join(filter(None, lines))
