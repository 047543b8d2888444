"""Differentiable inference for plant growth models.

Names are imported on first use, so that the command line starts without loading JAX.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plantjax.api.comparison import compare as compare
    from plantjax.api.evaluation import evaluate as evaluate
    from plantjax.api.filtering import filter as filter
    from plantjax.api.fitting import fit as fit
    from plantjax.api.forecasting import forecast as forecast
    from plantjax.api.inspection import inspect as inspect
    from plantjax.api.problem import Problem as Problem
    from plantjax.api.problem import load as load
    from plantjax.api.result import Result as Result
    from plantjax.api.result import load_result as load_result
    from plantjax.api.sensitivity import sensitivity as sensitivity
    from plantjax.api.simulation import simulate as simulate
    from plantjax.api.trees import TreeProblem as TreeProblem
    from plantjax.core.draw import Draw as Draw
    from plantjax.core.model import Curve as Curve
    from plantjax.core.model import Model as Model
    from plantjax.core.model import parameter as parameter
    from plantjax.core.model import setting as setting
    from plantjax.core.refusal import InputError as InputError
    from plantjax.io.checkpoints import checkpoint as checkpoint

# No option of `jit` reaches these settings, and XLA reads them only on first use.
_TUNING = (
    # A loop over small arrays becomes one function: a season's gradient is several times faster.
    "xla_cpu_small_while_loop_byte_threshold=1000000",
    # A particle's step is one long chain of operations, and a processor can run two side by side.
    "-force-vector-interleave=2",
)
if "xla_backend_extra_options" not in (_flags := os.getenv("XLA_FLAGS", "")):
    os.environ["XLA_FLAGS"] = f"{_flags} --xla_backend_extra_options={','.join(_TUNING)}".strip()

_HOMES = {
    "Curve": "core.model",
    "Draw": "core.draw",
    "InputError": "core.refusal",
    "Model": "core.model",
    "Problem": "api.problem",
    "Result": "api.result",
    "TreeProblem": "api.trees",
    "checkpoint": "io.checkpoints",
    "compare": "api.comparison",
    "evaluate": "api.evaluation",
    "filter": "api.filtering",
    "fit": "api.fitting",
    "forecast": "api.forecasting",
    "inspect": "api.inspection",
    "load": "api.problem",
    "load_result": "api.result",
    "parameter": "core.model",
    "sensitivity": "api.sensitivity",
    "setting": "core.model",
    "simulate": "api.simulation",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "models":
        return import_module("plantjax.models")
    if name not in _HOMES:
        raise AttributeError(f"module 'plantjax' has no attribute {name!r}")
    return getattr(import_module(f"plantjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "models"]
