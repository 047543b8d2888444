"""Reading a config's inputs into a specification."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from plantjax.core.behaviour import confirming_once
from plantjax.core.error_laws import ErrorModel
from plantjax.core.exceptions import InputError, unknown
from plantjax.core.model import Curve, Model
from plantjax.core.structure import Structure, trace
from plantjax.problem import letter_case, observations
from plantjax.problem.clocks import read_clock
from plantjax.problem.config import Config, ConfigError, LetterCase
from plantjax.problem.covariates import read_covariates
from plantjax.problem.errors import censor, error_models, error_requests
from plantjax.problem.event_dates import delayed, read_tables, with_intervals
from plantjax.problem.groupings import read_grouping_columns
from plantjax.problem.guesses import guesses, with_guesses
from plantjax.problem.known_errors import read_known_errors
from plantjax.problem.model_hooks import without_absent_outputs
from plantjax.problem.model_parameters import DeclaredModel, check_values
from plantjax.problem.observations import Observed
from plantjax.problem.parameters import Choice, choose
from plantjax.problem.repeated_harvests import without_repeated_harvests
from plantjax.problem.seasons import read_seasons
from plantjax.problem.sheet import Sheet
from plantjax.problem.soil_parameters import with_soil_values
from plantjax.problem.sources import Sources
from plantjax.problem.specification import Specification
from plantjax.problem.units import Units, read_units
from plantjax.problem.variability import spread_requests


@confirming_once()
def read_specification(
    config: Config, sources: Sources, given: Model | Curve | DeclaredModel | None = None
) -> Specification:
    """An instance of a model that is `given` takes the place of the one that the config names."""
    data, until = config.data, config.forecast.until
    if not isinstance(given, DeclaredModel):
        given = DeclaredModel.read(config, sources, given)
    model, static_model = given.model, given.static_model
    requests, notes = list(given.requests), list(given.notes)
    structure = trace(static_model)
    outputs = [field.name for field in structure.outputs]
    wanted = observations.wanted_outputs(data, structure)

    measured_rows = partial(observations.measured_rows, outputs=wanted)
    units, sheets = read_units(
        data, sources, measured_rows, structure.events, wanted, structure.weather
    )
    if sheets:
        observations.check_named_columns(data, units, wanted)
    tables = read_tables(sheets, wanted, units, structure, notes)
    tables = without_repeated_harvests(tables, units, notes)
    if isinstance(model, Model) and type(model).absent_outputs is not Model.absent_outputs:
        seasons = read_seasons(data, sources, structure, units, tables, notes, until)
        asked = [choose(request, units) for request in requests]
        tables = [without_absent_outputs(table, structure, seasons, asked) for table in tables]

    errors = _error_models(config, structure, wanted, sheets, tables, notes)
    tables, errors, known = read_known_errors(tables, errors, config.errors, units, wanted)
    tables, errors = with_intervals(tables, errors)
    requests, from_soil = with_soil_values(model, requests, units, notes)
    known |= from_soil

    if isinstance(model, Curve):
        clock = read_clock(model, data, sources, structure, units, tables, notes)
        tables, seasons, ends, in_days = clock
        if names := structure.covariates:
            tables, seasons = read_covariates(tables, names, units, np.dtype(config.precision))
    else:
        seasons = read_seasons(data, sources, structure, units, tables, notes, until)
        tables, ends, in_days = delayed(tables, seasons.steps), units.ends, True
    observed_rows = observations.to_observations(tables, errors, structure)
    if isinstance(model, Curve) and tables:
        requests = with_guesses(requests, guesses(model, outputs, errors, observed_rows))
    requests += error_requests(errors, config.errors, observed_rows)
    observed_rows = censor(observed_rows, errors, config.errors, notes)
    choices = [
        Choice(request, known[request.name]) if request.name in known else choose(request, units)
        for request in requests
    ]
    check_values(model, static_model, choices, units.names)
    read_grouping_columns(choices, units)
    choices += [choose(r, units) for r in spread_requests(choices, config.random.correlated)]
    if not tables and np.isnan(ends).all() and structure.is_curve:
        raise ConfigError("data.end", "with no observations, say at what time the curve ends")
    notes += observations.unused_columns(units, outputs)
    _check_letter_case(units, choices, data.letter_case)
    scalars = structure.scalar_outputs
    if data.harvest and data.harvest not in scalars:
        raise ConfigError("data.harvest", unknown("whole-plant output", data.harvest, scalars))
    spec = Specification(
        config=config,
        model=model,
        static_model=static_model,
        unit_names=units.names,
        start_dates=np.where(in_days, units.starts, np.datetime64("NaT", "D")),
        errors=errors,
        observations=observed_rows,
        seasons=seasons,
        choices=choices,
        notes=list(dict.fromkeys(notes)),
        checksums=dict(sorted(sources.checksums.items())),
        ends=ends,
        weather_files=units.weathers,
        sources=sources.reopened({}),
        covariates={
            column: letter_case.spelled(levels, data.letter_case)
            for column, levels in units.covariates().items()
        },
    )
    return spec if config.model_error in ("auto", False) else spec.with_model_error()


def _error_models(
    config: Config,
    structure: Structure,
    wanted: Collection[str],
    sheets: Sequence[Sheet],
    tables: Sequence[Observed],
    notes: list[str],
) -> list[ErrorModel]:
    """Those of the measured outputs or, with no observations, of those named under [errors]."""
    measured = {
        output
        for table in tables
        for output, (_, values) in table.values.items()
        if not np.isnan(values).all()
    }
    if sheets and not measured:
        raise InputError(f"{sheets[0].table.source}: no row holds a measured value")
    outputs = [field.name for field in structure.outputs]
    named = [output for output in wanted if output in config.errors]
    errors = error_models(config.errors, outputs, measured or named, structure.events)
    in_use = {name for error in errors for name in (error.output, error.owner)}
    if errors and (idle := [output for output in named if output not in in_use]):
        notes.append(f"Named under [errors] but never measured: {', '.join(idle)}.")
    return errors


def _check_letter_case(units: Units, choices: Sequence[Choice], rule: LetterCase | None) -> None:
    letter_case.check(units.names, rule, "units")
    for choice in choices:
        ids = [*(coordinate.id for coordinate in choice.coordinates), *choice.fixed_levels]
        letter_case.check((own.name for own in ids), rule, choice.request.name)
