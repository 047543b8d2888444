"""Changing a set of files in a folder all at once, whatever else the folder holds.

The files are written to a temporary folder and flushed to disk. One rename then commits them: to
the folder's own name if it is new, or else to `.plantjax-incoming` inside it, from where they are
moved into place. A process killed before that rename has changed nothing. If it is killed after,
`locate` still finds every new file, and the next writer finishes the move.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

INCOMING = ".plantjax-incoming"


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder on the same disk as `folder`, which is removed unless it is committed."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    with TemporaryDirectory(prefix=".plantjax-", dir=nearest) as temporary:
        # A temporary folder is private to its owner; one made inside it has the usual permissions.
        staged = Path(temporary, "staged")
        staged.mkdir()
        yield staged


def seal(staged: Path) -> None:
    """Wait until the staged files are on the disk."""
    for path in (*staged.iterdir(), staged):
        _flush(path)


def commit(staged: Path, folder: Path, obsolete: Iterable[str]) -> None:
    """Move the sealed files into `folder`, and delete the `obsolete` ones that are there."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        staged.rename(folder)
        _flush(folder.parent)
        return
    finish(folder)
    staged.rename(folder / INCOMING)
    _flush(folder)
    for name in obsolete:
        (folder / name).unlink(missing_ok=True)
    finish(folder)


def locate(folder: Path, name: str) -> Path:
    """Where the last committed version of a file lies."""
    waiting = folder / INCOMING / name
    return waiting if waiting.exists() else folder / name


def finish(folder: Path) -> None:
    """Move the files of the last commit into place, if its writer did not."""
    incoming = folder / INCOMING
    if incoming.exists():
        for path in list(incoming.iterdir()):
            path.replace(folder / path.name)
        _flush(folder)
        incoming.rmdir()


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
