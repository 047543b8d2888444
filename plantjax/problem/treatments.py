"""DSSAT experiments as tables of units: their names, soils, weather and management."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.problem.config import ConfigError
from plantjax.problem.sheet import Sheet, unit_labels
from plantjax.problem.sources import Sources
from plantjax.readers.dssat.dates import NOT_A_DATE, year_of
from plantjax.readers.dssat.experiment import Experiment, ExperimentTable, Treatment
from plantjax.readers.dssat.management import read_applications
from plantjax.readers.dssat.modifications import read_modification
from plantjax.readers.dssat.soil import (
    SOIL_COVARIATES,
    SoilProfile,
    read_profile,
    soil_covariates,
    soil_files,
)
from plantjax.readers.dssat.weather import Station
from plantjax.readers.stations import table_of
from plantjax.readers.tables import Cells


class TreatmentWeather(NamedTuple):
    files: dict[str, tuple[str, ...]]  # by unit
    absent: dict[str, str]  # why a unit has none
    notes: list[str]


class _Listed(NamedTuple):
    unit: str
    experiment: Experiment
    treatment: Treatment


def experiment_of(listing: Sheet) -> Experiment | None:
    """The DSSAT experiment that serves as this table of units, if one does."""
    return listing.table.experiment if isinstance(listing.table, ExperimentTable) else None


def _treatments(listing: Sheet) -> Iterator[_Listed]:
    """The rows of a table of units, if it is an experiment."""
    if experiment := experiment_of(listing):
        by_row = {treatment.row: treatment for treatment in experiment.treatments}
        for unit, row in zip(unit_labels(listing), listing.table.rows, strict=True):
            yield _Listed(unit, experiment, by_row[row])


def named_apart(listings: Sequence[Sheet]) -> list[Sheet]:
    """Several experiments, with each unit named after its own, as in UFGA8201-3."""
    files: dict[tuple[str, str], str] = {}
    for listing in listings:
        if not experiment_of(listing):
            cause = f"only DSSAT experiments can be listed together, and {listing.file} is not one"
            raise ConfigError("data.units", cause)
        identity = Path(listing.table.source).name.casefold(), listing.table.checksum
        if earlier := files.get(identity):
            raise ConfigError("data.units", f"{earlier} and {listing.file} are the same experiment")
        files[identity] = listing.file

    def spellings(file: str) -> list[str]:
        path = Path(file.replace("\\", "/"))
        return [path.stem, path.name, file]

    named = []
    for listing in listings:
        others = [file for file in files.values() if file != listing.file]
        taken = {name.casefold() for file in others for name in spellings(file)}
        label = next(
            (n for n in spellings(listing.file) if n.casefold() not in taken), listing.file
        )
        numbers = listing.table.text("treatment")
        table = listing.table.with_column("unit", Cells.of(f"{label}-" + numbers))
        table = table.with_column("experiment", Cells.of(np.full(len(table), label, object)))
        named.append(dataclasses.replace(listing, table=table))
    return named


def fallows(listing: Sheet) -> list[str]:
    """The units in which nothing is planted."""
    return [unit for unit, _, treatment in _treatments(listing) if treatment.levels.get("MP") == 0]


def check_planting(listing: Sheet) -> None:
    """Refuse a treatment whose planting day the file does not give: no other may stand in."""
    for unit, experiment, treatment in _treatments(listing):
        place, level = experiment.place(treatment), treatment.levels.get("MP", 0)
        otherwise = f'or leave it out with exclude = ["{unit}"] under [data]'
        if experiment.value(treatment, "SM", "PLANT") in ("A", "F"):
            raise InputError(
                f"{place} has automatic planting, whose day only DSSAT can compute; write the real "
                f"day as PDATE and set PLANT to R in *SIMULATION CONTROLS, {otherwise}"
            )
        if np.isnat(experiment.start(treatment)):
            written = experiment.value(treatment, "MP", "PDATE")
            cause = f"PDATE {written!r}, which {NOT_A_DATE}" if written else "no planting date"
            raise InputError(
                f"{place} (MP {level}) has {cause}; write it in *PLANTING DETAILS, {otherwise}"
            )


def with_soils(listing: Sheet, sources: Sources) -> Sheet:
    """With a column for each property of the soil. A fault matters only if one is asked for."""

    @cache
    def profile(experiment: Experiment, soil: str) -> SoilProfile | None:
        for file in soil_files(experiment, soil):
            name = sources.beside(listing.file, file)
            if found := read_profile(sources.text(name), sources.folder / name, soil):
                return found
        return None

    def covariates(experiment: Experiment, treatment: Treatment) -> tuple[dict[str, float], str]:
        """The values, and why any of them is missing."""
        if not (soil := experiment.value(treatment, "FL", "ID_SOIL")):
            return {}, "its field has no ID_SOIL"
        try:
            if found := profile(experiment, soil):
                cause = f"soil {soil} or the initial conditions lack a value for it"
                return soil_covariates(found, experiment, treatment), cause
        except InputError as error:
            return {}, str(error)
        return {}, f"soil {soil} is in no .SOL file beside the experiment, or in ../Soil"

    table = listing.table
    rows = [covariates(experiment, treatment) for _, experiment, treatment in _treatments(listing)]
    for name in SOIL_COVARIATES:
        values = np.array([own.get(name, math.nan) for own, _ in rows], float)
        table = table.with_column(name, Cells.of_values(values.round(10)))
    causes = {row: cause for row, (_, cause) in zip(table.rows.tolist(), rows, strict=True)}
    return dataclasses.replace(
        listing,
        table=dataclasses.replace(table, typed=table.typed | {*SOIL_COVARIATES}),
        used=set(table.header),
        absent=dict.fromkeys(SOIL_COVARIATES, causes),
    )


def read_management(listing: Sheet, name: str, starts: np.ndarray, notes: list[str]) -> Sheet:
    """An experiment's amounts of an input, as rows of unit, date and amount.

    An amount from before a unit's start is given on its first day, unless the initial conditions
    are later, and so include it.
    """
    rows, units = [], []
    remarks: dict[str, list[str]] = {}
    for position, (unit, experiment, treatment) in zip(
        listing.unit, _treatments(listing), strict=True
    ):
        applications, left_out = read_applications(experiment, treatment, name)
        start, simulated = starts[position], experiment.date(treatment, "SM", "SDATE")
        # DSSAT applies an amount from its first day on, even if ICDAT is later.
        known = np.minimum(experiment.date(treatment, "IC", "ICDAT"), np.fmin(simulated, start))
        said = [f"{kind} were left out" for kind in left_out]
        for row, day, amount in applications:
            if day < known:
                said.append("amounts from before the initial conditions were left out")
                continue
            if day < start:
                said.append("amounts from before the start are given on the first day")
            rows.append((row, [unit, str(max(day, start)), repr(float(amount))]))
            units.append(position)
        for remark in dict.fromkeys(said):
            remarks.setdefault(remark, []).append(unit)
    source = listing.table.source
    for remark, concerned in remarks.items():
        notes.append(f"In the {name} of {source}, {remark} (units {', '.join(concerned)}).")
    table = table_of(Path(source), listing.table.format, ["unit", "date", name], rows)
    table = dataclasses.replace(table, typed=frozenset([name]))
    return Sheet(table, listing.data, unit=np.array(units, int), file=listing.file)


def read_treatment_weather(
    listings: Sequence[Sheet], needed: Mapping[str, np.datetime64], sources: Sources
) -> TreatmentWeather:
    """Each unit's weather up to the day that it is `needed`, with its modifications."""

    @cache
    def dates_in(file: str) -> np.ndarray:
        table = sources.table(file)
        if not table.find("DATE") or not len(table):
            raise InputError(f"{table.source}: this is not a DSSAT weather file")
        return table.dates(str(table.find("DATE")))

    @cache
    def present(listing: Sheet, experiment: Experiment) -> dict[str, str]:
        files = experiment.files.items()
        return {name: sources.beside(listing.file, f) for name, f in files if name.endswith(".WTH")}

    found = TreatmentWeather({}, {}, [])
    unfound: set[str] = set()
    for listing in listings:
        for unit, experiment, treatment in _treatments(listing):
            station = Station(experiment.value(treatment, "FL", "WSTA").upper())
            planted = experiment.start(treatment)
            simulated = np.fmin(experiment.date(treatment, "SM", "SDATE"), planted)
            days = simulated, planted, needed[unit]
            files = station.files(days, present(listing, experiment), dates_in)
            if not files:
                cause = _absence(experiment, treatment, station, planted)
                unfound.add(station.code)
                if listing.data.weather and len(unfound) > 1:
                    raise InputError(
                        f"{cause}. The config's `weather` cannot stand for two stations"
                    )
                if not (files := listing.data.weather):
                    found.absent[unit] = cause
            if modification := read_modification(experiment, treatment):
                files = [sources.modified(file, modification) for file in files]
                found.notes.append(
                    f"The weather is changed by {modification.label} in "
                    f"{', '.join(modification.quantities)}. The model responds only to the "
                    "weather that it reads."
                )
            found.files[unit] = tuple(files)
    return found


def _absence(
    experiment: Experiment, treatment: Treatment, station: Station, planted: np.datetime64
) -> str:
    place = experiment.place(treatment)
    if not station.code:
        return f"{place} has no weather station; write its WSTA in *FIELDS"
    return (
        f"{place} needs the weather file {station.first_file(year_of(planted))}; put it beside the "
        "experiment, or in ../Weather"
    )
