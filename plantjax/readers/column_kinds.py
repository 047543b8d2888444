"""Whether a column that nobody has described holds numbers, dates or text."""

import numpy as np

from plantjax.readers.spelling import decimal_marks, to_dates
from plantjax.readers.tables import Table, folded, split_unit

_SAMPLE = 50


def kind_of(table: Table, column: str) -> str:
    """What most of its first cells are: "number", "date" or "text"."""
    name = folded(table.aliases.get(column) or split_unit(column)[0])
    if name == "unit":
        return "text"
    cells = table.text(column)[table.filled(column)][:_SAMPLE]
    if name != "date" and sum(bool(decimal_marks([c])) for c in cells) > len(cells) / 2:
        return "number"
    dated = ~np.isnat(to_dates(cells, "dmy")) | ~np.isnat(to_dates(cells, "mdy"))
    return "date" if name == "date" or dated.sum() > len(cells) / 2 else "text"
