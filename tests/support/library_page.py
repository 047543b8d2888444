"""The code that docs/library.md writes."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/library.md"


def written(name):
    """A function or a class, from the one block that defines it."""
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)
    (block,) = (block for block in blocks if re.search(rf"^(def|class) {name}\b", block, re.M))
    names = {}
    exec(block, names)
    return names[name]
