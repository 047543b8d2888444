"""The amounts of management that each unit received."""

from plantjax.results.report import words
from plantjax.results.report.view import ReportTable, Section, View, subset

MAX_UNITS = 60


def totals(view: View) -> Section | None:
    if (table := view.rows("management")) is None:
        return None
    units = list(table.groupby("unit", sort=False))
    rows = [
        [
            str(unit),
            words.number(own["end_time"].iloc[0], 0),
            *(
                f"{words.number(total)} on {words.count(days, 'day')}" if days else "none"
                for total, days in zip(own["total"], own["days"], strict=True)
            ),
        ]
        for unit, own in units[:MAX_UNITS]
    ]
    text = "The totals that the model was given, from each unit's start to its last time."
    text += subset(len(rows), len(units), "units", "management.csv", "the first")
    headings = ["Unit", "Last time", *table["input"].unique()]
    return Section("Management", text, tables=[ReportTable(headings, rows)])
