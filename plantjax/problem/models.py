"""Finding the model that a config names."""

import dataclasses
import sys
import sysconfig
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from plantjax.core.exceptions import InputError, unknown
from plantjax.core.model import Curve, Model, setting_names
from plantjax.models import MODELS
from plantjax.problem.config import ConfigError
from plantjax.problem.model_hooks import SourceInputs
from plantjax.problem.parameter_files import Files, merged
from plantjax.problem.sources import Sources

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def load_model(
    name: str, settings: Mapping[str, Any], sources: Sources, files: Files = ()
) -> Model | Curve:
    """The built-in model or the "file.py:Class" of this name. Files give any other settings."""
    kind = _find(name, sources)
    known = setting_names(kind)
    for setting in settings:
        if setting not in known:
            raise ConfigError("settings", unknown("setting", setting, known))
    settings = kind.read_settings(
        _settings_in(files, kind, settings) | dict(settings), SourceInputs(sources)
    )
    try:
        return kind(**{setting: _hashable(value) for setting, value in settings.items()})
    except InputError as error:
        raise ConfigError("settings", str(error)) from None
    except Exception as error:
        raise ConfigError("model", f"{name} cannot be created: {error}") from error


def with_settings(model: Model | Curve, files: Files) -> Model | Curve:
    """An instance, with the files' values for the settings that it left at their defaults."""
    fields = {field.name: field for field in dataclasses.fields(model)}
    own = (
        [name for name in setting_names(model) if getattr(model, name) != fields[name].default]
        if files
        else []
    )
    if not (settings := _settings_in(files, type(model), own)):
        return model
    try:
        return dataclasses.replace(model, **settings)
    except (InputError, TypeError) as error:
        raise ConfigError("data.parameter_files", f"{', '.join(settings)}: {error}") from None


def _settings_in(files: Files, kind: type[Model | Curve], given: Collection[str]) -> dict[str, Any]:
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    values = merged(files, setting_names(kind))
    return {name: values[name].setting(defaults[name]) for name in values if name not in given}


def name_of(model: Model | Curve) -> str:
    """A built-in model's config name, and any other's class name."""
    built_in = {kind: name for name, kind in MODELS.items()}
    return built_in.get(type(model), type(model).__name__)


def _find(name: str, sources: Sources) -> type[Model | Curve]:
    if name in MODELS:
        return MODELS[name]
    file, _, class_name = name.rpartition(":")
    if not file.endswith(".py"):
        hint = 'a model of your own is named like "grass.py:Grass"'
        cause = hint if ".py" in name else f"{unknown('model', name, MODELS)} ({hint})"
        raise ConfigError("model", cause)
    module = _run(str((sources.folder / file).resolve()), sources.text(file))
    defined = {
        key: kind
        for key, kind in vars(module).items()
        if isinstance(kind, type) and issubclass(kind, Model | Curve) and kind not in (Model, Curve)
    }
    if class_name not in defined:
        raise ConfigError("model", f"{file}: {unknown('Model or Curve', class_name, defined)}")
    return defined[class_name]


def _run(path: str, source: str) -> ModuleType:
    """Run the file each time, since what it reads may have changed."""
    module = ModuleType(f"plantjax_model_{Path(path).stem}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses look their module up
    try:
        with _forgetting_imports(Path(path).parent):
            exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == path]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        cause = error.msg if isinstance(error, SyntaxError) else error
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{path}, line {line}: {kind}{cause}") from error
    return module


@contextmanager
def _forgetting_imports(folder: Path) -> Iterator[None]:
    """Helpers that the block imports from this folder are read again by the next such block."""
    known, compiled = set(sys.modules), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # Python would miss an edit that keeps a file's size and second
    try:
        yield
    finally:
        sys.dont_write_bytecode = compiled
        new = {name: module for name, module in list(sys.modules.items()) if name not in known}
        own = {name for name, module in new.items() if _is_helper(module, folder)}
        for name in new:
            if name.partition(".")[0] in own:
                del sys.modules[name]


def _is_helper(module: ModuleType, folder: Path) -> bool:
    """Whether a module is the modeller's own: in the folder, and no part of an installation."""
    about = getattr(module, "__dict__", {})
    if not (place := about.get("__file__") or next(iter(about.get("__path__", ())), None)):
        return False
    path = Path(place).resolve()
    installed = "site-packages" in path.parts or path.is_relative_to(_STANDARD_LIBRARY)
    return path.is_relative_to(folder) and not installed


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
