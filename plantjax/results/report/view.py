"""What a section of the report is given, and what it gives back."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from plantjax.models import MODELS
from plantjax.results.model_sections import model_sections
from plantjax.results.report.words import Summary, number


class View(NamedTuple):
    """A result, of which any table may be absent."""

    summary: Summary
    tables: Mapping[str, pd.DataFrame]
    draws: Any = None  # a sampler's DataTree
    maps: Any = None  # a region's Dataset

    def rows(self, name: str) -> pd.DataFrame | None:
        """A table, unless it is absent or empty."""
        return self.tables[name] if name in self.tables and len(self.tables[name]) else None

    def model_sections(self) -> list[dict[str, Any]]:
        """The model's own sections. A built-in model gives them for a summary that has none."""
        if "model_sections" in self.summary:
            return self.summary["model_sections"]
        kind = MODELS.get(self.summary["model"])
        return model_sections(kind, self.summary) if kind else []

    def unit_of(self, output: str) -> str:
        return self.summary.get("output_units", {}).get(output, "")

    def observation_label(self, row: Any) -> str:
        """Its output, any rank, its date and, if there are several units, its unit."""
        parts = [row["output"], moment(row)]
        if not pd.isna(row["rank"]):
            parts.insert(1, f"rank {row['rank']}")
        if self.summary["units"] > 1:
            parts.append(row["unit"])
        return ", ".join(map(str, parts))

    def harvest_first(self, outputs: Iterable[str]) -> list[str]:
        return sorted(outputs, key=lambda output: output != self.summary.get("harvest"))


class Panel(NamedTuple):
    """One small plot. The user's names go in `title` and `note`, or through `name_rows`."""

    title: str
    note: str
    draw: Callable[[Axes], None]
    tall: bool = False  # a square picture that fills its frame


class Cell(NamedTuple):
    """An entry of a table that is more than plain text."""

    text: str
    note: str = ""
    flag: str = ""
    span: tuple[float, float] | None = None  # the ends of a bar, from −1 to 1
    colour: str = ""  # of a swatch before the text


class ReportTable(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    caption: str = ""
    folded: bool = False  # whether the reader opens it by its caption


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    text: str
    panels: Sequence[Panel] = ()
    key: Mapping[str, str] = dataclasses.field(default_factory=dict)  # a mark's style: its meaning
    tables: Sequence[ReportTable] = ()


def spread[Item](items: Sequence[Item], limit: int) -> list[Item]:
    """At most `limit` of the items, evenly spaced from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(limit, len(items))).round().astype(int)
    return [items[place] for place in places]


def subset(shown: int, total: int, things: str, table: str, how: str = "evenly spaced") -> str:
    """The sentence which says that only a part is shown."""
    if shown >= total:
        return ""
    return f" Shown: {shown:,} of {total:,} {things} ({how}); {table} has them all."


def moment(row: Any) -> str:
    """A row's date, or its time if there is no calendar."""
    return f"time {number(row.time)}" if pd.isna(row.date) else f"{row.date:%Y-%m-%d}"
