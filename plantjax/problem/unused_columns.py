"""The note on the columns of a table that nothing has read."""

from collections.abc import Collection, Iterable

_UNUSED = " that are not used: "


def unused_note(source: str, columns: Iterable[str]) -> str:
    return f"Columns of {source}{_UNUSED}{', '.join(columns)}."


def without_columns(note: str, used: Collection[str]) -> str:
    """A note, less any columns that have been `used` since. It is empty if no column is left."""
    head, joint, names = note.rpartition(_UNUSED)
    if not joint:
        return note
    rest = [name for name in names[:-1].split(", ") if name not in used]
    return f"{head}{joint}{', '.join(rest)}." if rest else ""
