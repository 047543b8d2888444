"""The headlines of scenarios and totals, and which rows of their tables lead."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from plantjax.results.report import words
from plantjax.workflows.sentences import usable

_MOST_SENTENCES = 6


def headlines(summary: words.Summary, tables: Mapping[str, pd.DataFrame]) -> list[str]:
    sentences = []
    if "differences" in tables:
        rows = usable(leading(summary, tables["differences"]), tables.get("status"))
        if rows["unit"].nunique() * rows["scenario"].nunique() <= _MOST_SENTENCES:
            first = rows.head(_MOST_SENTENCES).itertuples()
            sentences += [_of_unit(summary, row) for row in first]
        else:
            groups = rows.groupby(["output", "scenario"], sort=False)
            sentences += [_of_units(summary, own) for _, own in groups][:_MOST_SENTENCES]
    for name in ("totals", "total_differences"):
        if name in tables:
            rows = leading(summary, tables[name])
            if name == "totals" and "scenario" in rows:
                rows = rows[rows["scenario"] == summary["scenarios"][0]["name"]]
            first = rows[rows["statistic"] == "total"].head(_MOST_SENTENCES).itertuples()
            sentences += [_of_total(summary, row) for row in first]
    return sentences


def leading(summary: words.Summary, table: pd.DataFrame) -> pd.DataFrame:
    """The rows of the harvest or, if none is known, those of all scalar outputs."""
    rows = ordered(summary, table)
    is_harvest = rows["output"] == summary.get("harvest")
    if is_harvest.any():
        return rows[is_harvest]
    return rows if (kept := nonzero(rows)).empty else kept


def nonzero(table: pd.DataFrame) -> pd.DataFrame:
    """Less the outputs that are 0 in all rows, as are the differences in what nothing changes."""
    return table[table["output"].isin(table["output"][table[["lower", "upper"]].any(axis=1)])]


def ordered(summary: words.Summary, table: pd.DataFrame) -> pd.DataFrame:
    """The rows of scalar outputs that have numbers, by output, and with the harvest first."""
    rows = table[table["rank"].isna() & table["median"].notna()]
    places = {name: place for place, name in enumerate(rows["output"].unique())}
    places[summary.get("harvest")] = -1
    return rows.sort_values("output", kind="stable", key=lambda own: own.map(places))


def rounded(row: Any) -> words.Estimate:
    """A row's median and interval, to the digits that the interval supports."""
    return words.rounded(row.median, row.lower, row.upper)


def _against(summary: words.Summary, scenario: str) -> str:
    return f"{scenario} against {summary['scenarios'][0]['name']}"


def _value(row: Any, measure: str, is_difference: bool) -> str:
    numbers = rounded(row)
    text = f"{'+' * (is_difference and row.median > 0)}{numbers.value} {measure}".rstrip()
    if not row.sd:
        return f"{text}."
    text += f" (95%: {numbers.interval})"
    if is_difference:
        text += f"; the chance that it is positive is {words.percent(row.chance)}"
    return f"{text}."


def _of_unit(summary: words.Summary, row: Any) -> str:
    whose = f" of unit {row.unit}" if summary["units"] > 1 else ""
    value = _value(row, summary["output_units"].get(row.output, ""), is_difference=True)
    return f"{row.output}{whose}, {_against(summary, row.scenario)}: {value}"


def _of_units(summary: words.Summary, rows: pd.DataFrame) -> str:
    first = rows.iloc[0]
    low, middle, high = map(words.number, rows["median"].quantile([0, 0.5, 1]))
    value = f"{middle} {summary['output_units'].get(first['output'], '')}".rstrip()
    return (
        f"{first['output']}, {_against(summary, first['scenario'])}: {value} in the median unit, "
        f"and {low} to {high} in the {words.count(len(rows), 'unit')}."
    )


def _ending(row: Any) -> str:
    first, last = words.on_or_at(row.first_end), words.on_or_at(row.last_end)
    return f" {first}" if first == last else f", the first ending {first} and the last {last}"


def _of_total(summary: words.Summary, row: Any) -> str:
    text, is_difference = f"Total {row.output}", hasattr(row, "chance")
    text += f" in {row.level}" if hasattr(row, "level") else ""
    text += f" over {words.count(row.units, 'unit')}{_ending(row)}"
    if hasattr(row, "scenario"):
        text += f", {_against(summary, row.scenario) if is_difference else row.scenario}"
    return f"{text}: {_value(row, row.measured_in, is_difference)}"
