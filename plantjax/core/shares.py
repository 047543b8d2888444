"""Tables that are shares of one whole, such as those of the organs in a plant's growth.

A model divides them by their sum, so that one of them can be estimated alone. Other programs do
not, so they are divided before they are written to a file.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.core.table_layout import TableLayout

type Knots = list[tuple[float, float]]

_ROUNDING = 1e-4  # by which stated shares may miss 1
_STEP_WIDTH = 1e-3  # of the range of x. Within a narrower segment, tables may step one by one
_TOLERANCE = 1e-3  # of a written share, between its knots
_HALVINGS = 10


def wholes(layouts: Iterable[TableLayout]) -> list[list[TableLayout]]:
    """The tables that share each whole."""
    found = defaultdict(list)
    for layout in layouts:
        if layout.share_of:
            found[layout.share_of].append(layout)
    return list(found.values())


def check_shares(layouts: Iterable[TableLayout]) -> None:
    """Constant shares that do not add up to 1 are a mistake in the user's file."""
    for whole in wholes(layouts):
        if any(layout.parameters for layout in whole):
            continue
        x = np.unique(np.concatenate([layout.x for layout in whole]))
        wide = np.diff(x) > _STEP_WIDTH * np.ptp(x)
        thirds = (x[:-1, None] + np.diff(x)[:, None] * [1 / 3, 2 / 3])[wide]
        places = np.append(x[0], thirds)
        sums = np.sum([np.interp(places, layout.x, layout.y) for layout in whole], axis=0)
        worst = abs(sums - 1).argmax()
        if abs(sums[worst] - 1) > 2 * _ROUNDING:
            sources = ", ".join(dict.fromkeys(layout.source for layout in whole if layout.source))
            raise InputError(
                f"{sources or 'the model'}: {' + '.join(layout.name for layout in whole)} must be "
                f"1, but at x = {places[worst]:.3g} it is {sums[worst]:.4g}"
            )


def normalised(tables: Mapping[str, Knots]) -> dict[str, Knots]:
    """The tables divided by their sum, unless that is 1 already.

    A quotient is curved between the knots, so knots are added until straight lines follow it.
    """
    columns = [np.transpose(knots) for knots in tables.values()]

    def values_at(x: np.ndarray) -> np.ndarray:
        return np.array([np.interp(x, *own) for own in columns])

    def shares_at(x: np.ndarray) -> np.ndarray:
        values = values_at(x)
        return values / values.sum(axis=0)

    x = np.unique(np.concatenate([own[0] for own in columns]))
    sums = values_at(x).sum(axis=0)
    if abs(sums - 1).max() < _ROUNDING / 2:
        return dict(tables)
    if sums.min() <= 0:
        raise InputError(f"{' + '.join(tables)} is 0 at x = {x[sums.argmin()]:g}")
    for _ in range(_HALVINGS):
        middles, shares = (x[:-1] + x[1:]) / 2, shares_at(x)
        errors = abs(shares_at(middles) - (shares[:, :-1] + shares[:, 1:]) / 2).max(axis=0)
        x = np.union1d(x, middles[errors > _TOLERANCE].round(7))
    rows = shares_at(x).round(7).tolist()
    return {
        name: list(zip(x.tolist(), row, strict=True))
        for name, row in zip(tables, rows, strict=True)
    }
