"""A model, its data and what to estimate, from a config or from Python."""

import copy
import dataclasses
import datetime
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd
from jax import Array
from jax.typing import ArrayLike

from plantjax.core.exceptions import InputError, count
from plantjax.core.model import Curve, Model
from plantjax.problem.config import Config
from plantjax.problem.config_parsing import error_context, given_keys, parse_config, read_config
from plantjax.problem.inference import build_inference
from plantjax.problem.models import name_of
from plantjax.problem.record import provenance
from plantjax.problem.separation import separated
from plantjax.problem.sources import Sources
from plantjax.problem.specification import Specification
from plantjax.problem.specifying import read_specification
from plantjax.readers.raster_files import is_xarray
from plantjax.ssm.inference_problem import InferenceProblem

if TYPE_CHECKING:  # they import the numerical code, which building a problem does not need
    import xarray as xr

    from plantjax.problem.likelihood import Kind, LogLikelihood
    from plantjax.problem.posterior import Posterior
    from plantjax.problem.regions.region import Region

TableLike = pd.DataFrame | str | os.PathLike[str]
type TableOrRaster = TableLike | xr.Dataset | xr.DataArray

_OF_TABLES = ("_spec", "inference", "unit_names", "start_dates", "notes", "covariates", "groups")


class Problem:
    """A model with its data, checked and ready for any method. Building one compiles nothing.

    The arguments are the config's keys, with dicts in place of its tables. `model` is an instance
    or a name, and a table is a DataFrame or a path. `weather` may also be a list of tables to
    join, or a dict of DataFrames whose keys the `weather` column of `units` names.

    If `observations`, `units` or `weather` are rasters, the problem is a region of their cells.
    """

    _region: "Region | None" = None

    def __init__(
        self,
        model: Model | Curve | str,
        observations: TableOrRaster | Sequence[TableOrRaster] | None = None,
        weather: TableOrRaster | Sequence[TableOrRaster] | Mapping[str, pd.DataFrame] | None = None,
        *,
        units: TableOrRaster | Sequence[TableOrRaster] | None = None,
        management: TableLike | None = None,
        latitude: float | None = None,
        elevation: float | None = None,
        parameter_files: Sequence[str] | None = None,
        start: datetime.date | str | None = None,
        end: datetime.date | str | int | None = None,
        parameters: Mapping[str, Any] | None = None,
        errors: Mapping[str, Any] | None = None,
        random: Mapping[str, Any] | None = None,
        columns: Mapping[str, Any] | None = None,
        wide: str | None = None,
        outputs: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        weather_columns: Mapping[str, Any] | None = None,
        fill_weather: bool | None = None,
        date_order: str | None = None,
        decimal: str | None = None,
        letter_case: str | None = None,
        harvest: str | None = None,
        settings: Mapping[str, Any] | None = None,
        fit: Mapping[str, Any] | None = None,
        precision: str = "float64",
        seed: int = 0,
    ) -> None:
        if not isinstance(model, Model | Curve | str):
            raise InputError(f"model: expected a name or an instance, as in Grass(), not {model!r}")
        if settings and not isinstance(model, str):
            raise InputError("settings: give them to the model itself when you create it")
        frames: dict[str, Any] = {}
        data = given_keys(
            observations=_table_names(observations, "observations", frames),
            units=_table_names(units, "units", frames),
            weather=_named_weather(weather, frames),
            management=table_name(management, "management", frames),
            latitude=latitude,
            elevation=elevation,
            parameter_files=parameter_files,
            start=start,
            end=end,
            columns=columns,
            wide=wide,
            outputs=outputs,
            exclude=exclude,
            weather_columns=weather_columns,
            fill_weather=fill_weather,
            date_order=date_order,
            decimal=decimal,
            letter_case=letter_case,
            harvest=harvest,
        )
        name, instance = (model, None) if isinstance(model, str) else (name_of(model), model)
        sections = given_keys(settings=settings, data=data, parameters=parameters, errors=errors)
        sections |= given_keys(random=random, fit=fit)
        with error_context(None):
            config = parse_config({"model": name, "seed": seed, "precision": precision} | sections)
            datasets = {name: frames.pop(name) for name in list(frames) if is_xarray(frames[name])}
            self._read(config, Sources(config.data, Path(), frames), datasets, instance)

    @classmethod
    def _load(cls, path: Path) -> Self:
        problem, config = cls.__new__(cls), read_config(path)
        with error_context(path):
            problem._read(config, Sources(config.data, path.parent, {}), {}, None)
        return problem

    def _read(
        self,
        config: Config,
        sources: Sources,
        datasets: Mapping[str, Any],
        model: Model | Curve | None,
    ) -> None:
        if not (datasets or sources.names_rasters()):
            self._adopt(read_specification(config, sources, model))
            return
        from plantjax.problem.regions.region import Region  # xarray is slow to import

        self._region = Region.read(config, sources, datasets, model)
        self.config, self.model = config, self._region.declared.model
        self.model_name = name_of(self.model)

    if not TYPE_CHECKING:  # which would then take any name for an attribute

        def __getattr__(self, name: str) -> Any:
            """A region's cells become tables only for what needs them all at once."""
            if name not in _OF_TABLES or self._region is None:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            self._adopt(self._region.as_tables())
            return getattr(self, name)

    @classmethod
    def _of(cls, spec: Specification) -> Self:
        problem = cls.__new__(cls)
        problem._adopt(spec)
        return problem

    def _adopt(self, spec: Specification) -> None:
        self._spec = spec
        self.inference = build_inference(spec)
        self.config = spec.config
        self.model = spec.model
        self.model_name = name_of(spec.model)
        self.unit_names = spec.unit_names
        self.start_dates = spec.start_dates
        self.notes = spec.notes
        self.covariates = spec.covariates
        self.groups = spec.groups

    def _with_notes(self, notes: list[str], model_error: dict[str, Any]) -> Self:
        """With more to say in a result, and nothing else changed."""
        problem, record = copy.copy(self), self._spec.model_error_record | model_error
        problem.notes, problem._region = self.notes + notes, None
        problem._spec = dataclasses.replace(
            self._spec, notes=problem.notes, model_error_record=record
        )
        return problem

    @cached_property
    def _inference_with_model_error(self) -> InferenceProblem:
        return build_inference(self._spec.with_model_error())

    @cached_property
    def description(self) -> dict[str, Any]:
        """The config and the SHA-256 of each input, ready for JSON."""
        return provenance(self.config, self._spec.checksums)

    @cached_property
    def observations(self) -> pd.DataFrame:
        """One row for each observation: unit, time, date, output, rank, value, censored."""
        return self._spec.observation_table()

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """One row for each number to estimate, at its start, and for each fixed parameter."""
        return self._spec.parameters()

    @cached_property
    def parameter_rows(self) -> list[Any]:
        """The same rows, as named tuples."""
        return self._spec.parameter_rows()

    def likelihood(self, name: "Kind" = None, **options: Any) -> "LogLikelihood":
        """The log-likelihood as a pure `f(values, key)`, which works under jit, vmap and grad.

        The name is "exact", "laplace", "particle", "ekf" or "ukf", or a function `(ssm, key)` for
        one unit. With none, it is the one that suits the model. A value or a gradient that would
        be wrong is refused. Random parameters are integrated out. So is model error, which under
        "auto" is there only if the values name it, as those of a fit that chose it do.
        """
        from plantjax.problem.likelihood import LogLikelihood

        undecided = self.config.model_error == "auto" and not self._spec.discrepancy
        with_model_error = (lambda: self._inference_with_model_error) if undecided else None
        requests = [choice.request for choice in self._spec.choices]
        bounds = {own.name: (own.declared.lower, own.declared.upper) for own in requests}
        seed = self.config.seed
        return LogLikelihood.of(self.inference, seed, name, options, bounds, with_model_error)

    def log_likelihood(self, values: Mapping[str, ArrayLike] | None = None) -> Array:
        """`likelihood()` at these values, with the random numbers that the config's seed fixes."""
        return self.likelihood()(values)

    def posterior(self, likelihood: "Kind" = None, **options: Any) -> "Posterior":
        """The posterior on a flat unconstrained vector. The arguments are those of `likelihood`.

        Every free parameter needs a prior or two bounds, as in the built-in samplers.
        """
        from plantjax.problem.posterior import Posterior

        if likelihood == "particle":  # a pseudo-marginal sampler needs every estimate, however low
            options = {"check": False} | options
        return Posterior.of(self.likelihood(likelihood, **options))

    def starting_from(self, values: Mapping[str, float]) -> Self:
        """The same problem, with values matched by name, such as the estimates of a saved fit.

        A free parameter starts there, clipped into its bounds, and a plain name serves all of its
        levels. A parameter that the config does not list is fixed there. One that it fixes stays.
        """
        return self._of(self._spec.starting_from(dict(values)))

    def separated(self, each: str) -> Self:
        """The same problem, in which the levels of a column share no free parameter."""
        return self._of(separated(self._spec, each))

    def __repr__(self) -> str:
        if self._region:
            return f"<Problem: {self.model_name}; a region of {len(self._region.cells):,} cells>"
        dataset = self.inference.dataset
        kind = "stochastic" if dataset.structure.is_stochastic else "deterministic"
        units = count(dataset.units, "unit")
        outputs = ", ".join(error.output for error in dataset.errors)
        values = len(self.inference.observations.value)
        measured = f"{values:,} values of {outputs}" if values else "no observations"
        free = ", ".join((*self.inference.free, *self.inference.free_terms)) or "nothing"
        return f"<Problem: {kind} {self.model_name}; {units}; {measured}; estimates {free}>"


def table_name(table: Any, name: str, frames: dict[str, pd.DataFrame]) -> str | None:
    """A table's name in the config. A DataFrame is put in `frames` under that name."""
    if isinstance(table, pd.DataFrame):
        frames[name] = table
        return name
    if not isinstance(table, str | os.PathLike | None):
        raise InputError(f"{name}: expected a DataFrame or a path, not a {type(table).__name__}")
    return None if table is None else os.fspath(table)


def _named_weather(weather: Any, frames: dict[str, pd.DataFrame]) -> Any:
    if isinstance(weather, Mapping) and not is_xarray(weather):
        for name, frame in weather.items():
            if not isinstance(frame, pd.DataFrame):
                raise InputError(f"weather: expected a dict of DataFrames, but {name!r} is not one")
            frames[str(name)] = frame
        return None
    return _table_names(weather, "weather", frames)


def _table_names(tables: Any, name: str, frames: dict[str, Any]) -> Any:
    """An xarray object is put in `frames` too."""

    def named(table: Any, name: str) -> str | None:
        if not is_xarray(table):
            return table_name(table, name, frames)
        frames[name] = table
        return name

    if isinstance(tables, list | tuple):
        return [named(table, f"{name}[{i}]") for i, table in enumerate(tables)]
    return named(tables, name)
