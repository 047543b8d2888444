"""The headlines of a forecast, an evaluation and a comparison, which need no plotting library."""

from typing import Any

import pandas as pd

from plantjax.core.exceptions import listed
from plantjax.filters.status import UNUSABLE
from plantjax.results.report import words
from plantjax.results.report.words import percent


def forecast_sentence(summary: words.Summary, row: Any) -> str:
    """A row of the `forecast` table."""
    unit = summary["output_units"].get(row.output, "")
    rounded = words.rounded(row.median, row.lower, row.upper)
    when = f"at time {row.time}" if pd.isna(row.date) else f"on {row.date:%Y-%m-%d}"
    whose = f" of unit {row.unit}" if summary["units"] > 1 else ""
    text = f"{row.output}{whose} {when}: {rounded.value} {unit}".rstrip()
    text += f" (95%: {rounded.interval})"
    if words.known(row.chance):
        text += f"; the chance of passing {words.number(row.threshold)} is {percent(row.chance)}"
    return f"{text}."


def event_sentence(summary: words.Summary, row: Any) -> str:
    """A row of a forecast's table `events`."""
    subject = row.event + f" of unit {row.unit}" * (summary["units"] > 1)
    when = words.event_moment(row.time, row.date)
    if row.observed:
        return f"{subject}: {when}, as observed."
    end = words.event_moment(row.end_time, row.start + pd.Timedelta(days=row.end_time))
    chance = f"the chance that it is reached by {end} is {percent(row.chance)}"
    if not words.known(row.time_lower):
        return f"{subject}: {chance}."
    when = when if words.known(row.time) else "probably not reached"
    return f"{subject}: {when} (95%: {words.event_interval(row)}); {chance}."


def usable(table: pd.DataFrame, status: pd.DataFrame | None) -> pd.DataFrame:
    """A table's rows, less those of the units that failed or collapsed."""
    if status is None:
        return table
    return table[~table["unit"].isin(status["unit"][status["status"].isin(UNUSABLE)])]


def regional_sentence(summary: words.Summary, rows: pd.DataFrame) -> str:
    """The rows of the `forecast` table for one output in many units."""
    first = rows.iloc[0]
    unit = summary["output_units"].get(first["output"], "")
    low, middle, high = map(words.number, rows["median"].quantile([0.1, 0.5, 0.9]))
    text = f"{first['output']} at the end, in {words.count(len(rows), 'unit')}: {middle} {unit}"
    text = f"{text.rstrip()} in the median unit, and {low} to {high} in the middle 80%"
    if words.known(first["threshold"]):
        share, limit = percent(rows["chance"].mean()), words.number(first["threshold"])
        text += f"; {share} of them are expected to pass {limit}"
    return f"{text}."


def status_sentence(status: pd.DataFrame) -> str:
    counts = status["status"].value_counts()
    return f"Units: {', '.join(f'{count:,} {word}' for word, count in counts.items())}."


def harvest_sentence(summary: words.Summary, row: Any, named: bool) -> str:
    """A row of the table `harvest_scores` or `hindcast_scores`."""
    unit = summary["output_units"].get(row.output, "")
    seen = getattr(row, "seen", 0)
    when = f"after {seen:.0%} of the season" if seen else "from the start of the season"
    rmse = f"{words.digits(row.rmse)} {unit}".rstrip()
    text = f"{row.config}: " * named + f"Harvest of {row.output}, {when}: RMSE {rmse}"
    if words.known(row.efficiency):
        text += f", efficiency {words.number(row.efficiency, 2)}"
    if words.known(row.baseline_rmse):
        text += f" (the other units' mean: RMSE {words.digits(row.baseline_rmse)})"
    if hasattr(row, "seen"):
        text += (
            f"; {round(row.coverage * row.count)} of {row.count} measured inside the 95% interval"
        )
        text += " of the true value"
    return f"{text}."


def shortfalls(scores: pd.DataFrame, harvest: pd.DataFrame, named: bool) -> dict[str, str]:
    """For each output that a mean predicts as well as the model does, a warning."""
    found = {}
    for config, rows in harvest.groupby("config", sort=False):
        if (poor := rows[rows["skill"] <= 0]).empty:
            continue
        last, when = poor.iloc[-1], ""
        if len(poor) < len(rows):
            when = f" after {listed([f'{share:.0%}' for share in poor['seen']])} of the season"
        subject = f"the harvest of {last['output']}" + f" in {config}" * named + when
        prefix = f"{config}: " if named else ""
        found[subject] = (
            f"{prefix}The mean of the other units' harvests predicts {last['output']} better than "
            f"the model does{when}: its RMSE is {words.digits(last['baseline_rmse'])}, and the "
            f"model's is {words.digits(poor['rmse'].min())}{' at best' * (len(poor) > 1)}."
        )
    for row in scores[scores["efficiency"] <= 0].itertuples():
        prefix = f"{row.config}: " if named else ""
        dates = " on all dates" * bool((harvest["output"] == row.output).any())
        found[f"{row.output}{dates}" + f" in {row.config}" * named] = (
            f"{prefix}The mean of the measurements predicts {row.output} better than the model "
            f"does: the efficiency is {words.number(row.efficiency, 2)}."
        )
    return found


def comparison_sentences(table: pd.DataFrame) -> list[str]:
    """For filters and for estimators: the best, and the quickest that is nearly as good."""

    def named(row: pd.Series) -> str:
        size = f" with {row['particles']:,} particles" if row["particles"] else ""
        scores = f"CRPS {100 * row['crps']:.3g}%, coverage {percent(row['coverage'])}"
        return f"{row['method']}{size} ({scores}, {1000 * row['seconds']:,.1f} ms)"

    sentences = []
    for kind, rows in table[table["failures"] == 0].dropna().groupby("kind", sort=False):
        best = rows.sort_values("crps").iloc[0]
        quickest = rows[rows["crps"] <= 1.05 * best["crps"]].sort_values("seconds").iloc[0]
        other = f"; the quickest within 5% of it is {named(quickest)}"
        other = "" if quickest.name == best.name else other
        sentences.append(f"The best {kind} is {named(best)}{other}.")
    return sentences
