"""TOML or a mapping to a checked config, and the wording of its errors."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pydantic

from plantjax.core.exceptions import InputError
from plantjax.problem.config import TREE_MODEL, UNION_TAGS, Config, ConfigError
from plantjax.readers.files import BACKSLASH_ADVICE, read_text


@contextmanager
def error_context(path: Path | None) -> Iterator[None]:
    """Name the config's file, if it has one, in the errors of its keys."""
    try:
        yield
    except ConfigError as error:
        raise InputError(f"{path}: {error}" if path else str(error)) from None


_ESCAPE_ERROR = re.compile("hex value|escaped", re.IGNORECASE)


def read_toml(path: Path) -> dict[str, Any]:
    text, _ = read_text(path)
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        if _ESCAPE_ERROR.search(str(error)):
            line = re.findall(r"line \d+|$", str(error))[0] or "last line"
            raise InputError(f"{path}, {line}: {BACKSLASH_ADVICE}") from None
        raise InputError(f"{path}: this is not valid TOML: {error}") from None


def describes_trees(path: Path) -> bool:
    return read_toml(path).get("model") == TREE_MODEL


def read_config(path: Path) -> Config:
    given = read_toml(path)
    with error_context(path):
        return parse_config(given)


def parse_config(given: Mapping[str, Any]) -> Config:
    if "tree" in given:
        raise ConfigError("model", f'with [tree] it is "{TREE_MODEL}", not {given.get("model")!r}')
    errors = given.get("errors")
    if isinstance(errors, Mapping) and "model_error" in errors:  # the other keys there are outputs
        outputs = {key: entry for key, entry in errors.items() if key != "model_error"}
        given = {**given, "errors": outputs, "model_error": errors["model_error"]}
    return parse_as(Config, given)


def given_keys(**keys: Any) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def checked_options(command: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments, checked as the keys of the command's section are. None is left out."""
    given = {key: value for key, value in given.items() if value is not None}
    schema: Any = Config.model_fields[command].annotation
    with error_context(None):
        section = parse_as(schema, given, within=command)
    return {key: getattr(section, key) for key in given}


def checked_seed(seed: Any) -> int:
    with error_context(None):
        return parse_config({"model": "", "seed": seed}).seed


def parse_as[Schema: pydantic.BaseModel](
    schema: type[Schema], given: Mapping[str, Any], within: str = ""
) -> Schema:
    try:
        return schema.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
    parts = [str(part) for part in first["loc"] if part not in UNION_TAGS]
    key = ".".join([within, *parts] if within else parts)
    if key.startswith("model_error"):
        key = f"errors.{key.replace('.outputs', '', 1)}"
    if first["type"] == "value_error":
        raise ConfigError(key, str(first["ctx"]["error"]))
    if first["type"] == "missing":
        raise ConfigError(key, "this key is required")
    raise ConfigError(key, f"{first['msg'].removeprefix('Input ')}, not {first['input']!r}")
