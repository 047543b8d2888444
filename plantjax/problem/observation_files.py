"""Which tables hold the observations of which units."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from plantjax.core.exceptions import InputError
from plantjax.problem import at_harvest
from plantjax.problem.config import DataConfig
from plantjax.problem.sheet import LONE_UNIT, Sheet, files_named, unit_labels
from plantjax.problem.sources import Sources
from plantjax.problem.treatments import experiment_of
from plantjax.readers.dssat.summary import SUMMARY_FORMAT
from plantjax.readers.tables import Cells, Table


class OwnedSheet(NamedTuple):
    sheet: Sheet
    owners: list[str]  # the units that it may belong to


@dataclasses.dataclass
class _Claim:
    listing: Sheet | None
    owners: list[str]
    beside: str = ""  # "T" or "A", for a file that nothing names but that an experiment has


def observation_sheets(
    data: DataConfig,
    sources: Sources,
    listings: Sequence[Sheet],
    outputs: Collection[str],
    events: Collection[str],
    notes: list[str],
) -> list[OwnedSheet]:
    """Each table of observations. An experiment's own files are left out if they hold no output."""
    sheets, idle_series, found = [], [], []
    for file, claim in sorted(_claims(data, sources, listings).items()):
        try:
            table = sources.observations(file)
            if claim.beside == "A" and not table.find("TRNO"):
                raise InputError(f"{table.source}: this DSSAT file has no @ row with TRNO")
        except InputError as error:
            if claim.beside != "A" or events or at_harvest.named(data):
                raise
            notes.append(f"This file was not used: {error}.")
            continue
        if table.find("TRNO") and len(listings) > 1 and not claim.beside:
            raise InputError(
                f"{table.source}: its treatments could be those of any of the experiments; put it "
                "beside its own, with the same name but for the last letter"
            )
        remarks: list[str] = []
        sheet = Sheet(_by_treatment(table, claim, remarks), data, file=file)
        if table.format == SUMMARY_FORMAT:
            sheet = at_harvest.summary_sheet(sheet, claim.listing, outputs, events)
        found.append(sheet)
        if not claim.beside or any(map(sheet.find, [*outputs, *events])):
            sheets.append(OwnedSheet(sheet, claim.owners))
            notes += remarks
        elif claim.beside == "T":
            idle_series.append(OwnedSheet(sheet, claim.owners))
        else:
            notes.append(at_harvest.unused_summary(sheet))
    # With nothing else to go by, it is a fault that the config names none of a series' columns.
    sheets = sheets or idle_series
    notes += [f"{sheet.table.source} holds none of the outputs." for sheet, _ in idle_series]
    at_harvest.check_named(data, outputs, found)
    return sheets


def _claims(data: DataConfig, sources: Sources, listings: Sequence[Sheet]) -> dict[str, _Claim]:
    named = data.observations
    # The config may name, by another path, a file that an experiment finds by itself.
    spelled = {(sources.folder / file).resolve(): file for file in named}
    claims: dict[str, _Claim] = {}

    def claim(file: str, listing: Sheet, unit: str, beside: str) -> None:
        if beside:
            file = spelled.get((sources.folder / file).resolve(), file)
        if beside and file in claims and not claims[file].beside:
            del claims[file]
        own = claims.setdefault(file, _Claim(listing, [], beside))
        if own.beside == beside:
            own.owners.append(unit)

    for listing in listings:
        experiment = experiment_of(listing)
        summary = experiment.companion("A") if experiment else ""
        files = files_named(listing, "observations", sources)
        for unit, own in zip(unit_labels(listing), files, strict=True):
            if unit in data.exclude:
                continue
            if summary:
                claim(sources.beside(listing.file, summary), listing, unit, "A")
            for file in own or named:
                claim(file, listing, unit, "T" if experiment and own else "")
    for file in named:
        claims.setdefault(file, _Claim(None, [] if listings else [LONE_UNIT]))
    return claims


def _by_treatment(table: Table, claim: _Claim, notes: list[str]) -> Table:
    """In a DSSAT file, name each treatment after the unit that claims it, and drop the others."""
    column, listing = table.find("TRNO"), claim.listing
    if listing is None or column is None:
        return table
    present = list(dict.fromkeys(table.text(column)))
    names = unit_labels(listing)
    own = pd.Index(names).isin(claim.owners)
    numbers = np.full(len(names), present[0], object) if len(present) == 1 else names
    if claimed := listing.use("treatment"):
        numbers = np.where(listing.table.filled(claimed), listing.table.text(claimed), numbers)
    if experiment_of(listing):  # some of whose treatments may never have been measured
        if strays := [number for number in present if number not in numbers]:
            notes.append(
                f"Treatments of {table.source} that are not in the experiment were left out: "
                f"{', '.join(strays)}."
            )
    else:
        listing.table.refuse(
            own & ~np.isin(numbers, present),
            f"{table.source} has treatments {', '.join(present)}; give this unit one of them in a "
            "`treatment` column",
        )
    twice = own & pd.Index(np.where(own, numbers, "")).duplicated()
    listing.table.refuse(twice, f"another unit has the same treatment of {table.source}")
    table = table.take(np.isin(table.text(column), numbers[own]))
    units = dict(zip(numbers[own], names[own], strict=True))
    codes, texts = table.cells(column)
    renamed = np.array([units.get(text, "") for text in texts], object)
    return table.with_column(column, Cells(codes, renamed))
