"""A profile of a soil (.SOL) file, summed up in the numbers that a simple water balance needs."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from plantjax.core.exceptions import InputError
from plantjax.readers.dssat.columns import cut_numbers, is_missing, without_words
from plantjax.readers.dssat.experiment import Experiment, Treatment, number_in
from plantjax.readers.dssat.sections import Block, read_sections

_SURFACE = {
    "albedo": "SALB",
    "evaporation_limit": "SLU1",
    "drainage_rate": "SLDR",
    "curve_number": "SLRO",
}
_MEANS = {
    "wilting_point": "SLLL",
    "field_capacity": "SDUL",
    "saturation": "SSAT",
    "bulk_density": "SBDM",
    "organic_carbon": "SLOC",
    "clay": "SLCL",
    "silt": "SLSI",
}
_ROOT_ZONE_MEANS = {
    f"root_zone_{name}": _MEANS[name] for name in ("wilting_point", "field_capacity", "saturation")
}
SOIL_COVARIATES = (
    *("soil_depth", "available_water", "root_zone_depth", "root_zone_water", "conductivity"),
    *_MEANS,
    *_ROOT_ZONE_MEANS,
    *_SURFACE,
    *("initial_water_content", "initial_available_water", "initial_root_zone_water"),
    "initial_nitrogen",
)
_MM_PER_CM = 10
_HOURS_PER_DAY = 24


@dataclasses.dataclass(frozen=True, eq=False)
class SoilProfile:
    """Values by DSSAT's names, with NaN for a missing one."""

    surface: Mapping[str, float]
    bottoms: np.ndarray  # of the layers, in cm
    layers: Mapping[str, np.ndarray]

    def at(self, name: str, depths: np.ndarray) -> np.ndarray:
        """A variable in the layers that reach down to these depths."""
        values = self.layers.get(name, np.full(len(self.bottoms), np.nan))
        return values[np.searchsorted(self.bottoms, depths)]


def soil_files(experiment: Experiment, soil: str) -> list[str]:
    """Where to look, in DSSAT's order: in each folder SOIL.SOL, then the institute's file."""
    usual = ["SOIL.SOL", f"{soil[:2].upper()}.SOL"]

    def order(file: str) -> tuple[bool, int]:
        name = Path(file).name.upper()
        return Path(file).name != file, usual.index(name) if name in usual else len(usual)

    folder = experiment.path.parent
    files = [
        place + file.name
        for place in ["", *(f"../{soils.name}/" for soils in _named(folder / "..", "Soil"))]
        for file in _named(folder / place, "*.SOL")
    ]
    return sorted(files, key=order)


def _named(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern, case_sensitive=False))


def read_profile(text: str, path: Path, soil: str) -> SoilProfile | None:
    """The first profile of this name, if the file has one."""
    if soil.upper() not in text.upper():
        return None
    for section in read_sections(text, path):
        if section.title[:10].strip() == soil.upper():
            return _profile(section.blocks, path, soil)
    return None


def _profile(blocks: list[Block], path: Path, soil: str) -> SoilProfile:
    layered = next((block for block in blocks if {"SLB", "SLLL", "SDUL"} <= {*block.names}), None)
    if layered is None or not layered.lines:
        raise InputError(f"{path}: soil {soil} has no layers under SLB, SLLL and SDUL")
    layers = _columns(layered, path)
    bottoms, lowest, highest = layers["SLB"], layers["SLLL"], layers["SDUL"]
    faults = {
        "SLB must be deeper than in the layer above": ~(np.diff(bottoms, prepend=0) > 0),
        "SLLL and SDUL must lie between 0 and 1, with SLLL the lower": (
            (lowest < 0) | (lowest > highest) | (highest > 1)
        ),
    }
    for cause, faulty in faults.items():
        if faulty.any():
            raise InputError(f"{path}, row {layered.lines[faulty.argmax()][0]}: {cause}")
    surface = {
        name: float(values[0])
        for block in blocks
        if "SALB" in block.names and block.lines
        for name, values in _columns(block, path).items()
    }
    return SoilProfile(surface, bottoms, layers)


def _columns(block: Block, path: Path) -> dict[str, np.ndarray]:
    """The numbers of a block. Only the columns that are used must hold numbers."""
    used = {"SLB", "SRGF", "SSKS", *_SURFACE.values(), *_MEANS.values()}
    columns: dict[str, list[float]] = {name: [] for name in block.names if name in used}
    for row, line in block.lines:
        line = without_words(line, block, ("SCOM", "SLMH"))
        cells = dict(zip(block.names, cut_numbers(line, block.ends), strict=True))
        for name, values in columns.items():
            cell = "" if is_missing(cells[name]) else cells[name]
            values.append(number_in(cell, f"{path}, row {row}: {name}"))
    return {name: np.array(values) for name, values in columns.items()}


def soil_covariates(
    profile: SoilProfile, experiment: Experiment, treatment: Treatment
) -> dict[str, float]:
    """Each of `SOIL_COVARIATES`, with NaN for one that some layer has no value for."""
    depth = profile.bottoms[-1]
    initial_bottoms, initial = _initial_layers(experiment, treatment)
    # The initial conditions have layers of their own, so the profile is cut at both kinds.
    bottoms = np.union1d(profile.bottoms, initial_bottoms[initial_bottoms < depth])
    thickness = np.diff(bottoms, prepend=0)
    soil = {name: profile.at(name, bottoms) for name in ("SRGF", "SSKS", *_MEANS.values())}
    below = np.searchsorted(initial_bottoms, bottoms)
    start = {name: np.append(values, np.nan)[below] for name, values in initial.items()}

    # As in DSSAT, a layer with no initial value starts at field capacity.
    water = np.where(start["SH2O"] > 0, np.fmin(start["SH2O"], soil["SSAT"]), soil["SDUL"])
    capacity = (soil["SDUL"] - soil["SLLL"]) * thickness * _MM_PER_CM
    available = np.maximum(water - soil["SLLL"], 0) * thickness * _MM_PER_CM
    rooted = np.sign(soil["SRGF"])
    root_zone = thickness * rooted / _positive(np.asarray(thickness @ rooted))
    # 1 mg/kg in 1 cm of soil of 1 g/cm³ is 0.1 kg/ha. Old files write 0 for an unknown density.
    soil["SBDM"] = _positive(soil["SBDM"])
    nitrogen = (start["SNH4"] + start["SNO3"]) * soil["SBDM"] * thickness / 10
    return {
        "soil_depth": depth,
        "available_water": capacity.sum(),
        "root_zone_depth": thickness @ rooted,
        "root_zone_water": capacity @ rooted,
        # Water passes through the layers one after the other, so their mean is harmonic.
        "conductivity": _HOURS_PER_DAY * depth / (thickness / _positive(soil["SSKS"])).sum(),
        **{ours: soil[theirs] @ thickness / depth for ours, theirs in _MEANS.items()},
        **{ours: soil[theirs] @ root_zone for ours, theirs in _ROOT_ZONE_MEANS.items()},
        **{ours: profile.surface.get(theirs, np.nan) for ours, theirs in _SURFACE.items()},
        "initial_water_content": water @ thickness / depth,
        "initial_available_water": available.sum(),
        "initial_root_zone_water": available @ rooted,
        "initial_nitrogen": nitrogen.sum(),
    }


def _positive(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values, np.nan)


def _initial_layers(
    experiment: Experiment, treatment: Treatment
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The bottoms of the layers of *INITIAL CONDITIONS, and their values."""
    experiment.check_level(treatment, "IC")
    records = [r for r in experiment.records(treatment, "IC", "ICBL") if r.cells["ICBL"]]
    bottoms, *columns = (
        np.array([experiment.number(record, name) for record in records])
        for name in ("ICBL", "SH2O", "SNH4", "SNO3")
    )
    for record, rise, water in zip(records, np.diff(bottoms, prepend=0), columns[0], strict=True):
        place = f"{experiment.path}, row {record.row}"
        if rise <= 0:
            raise InputError(f"{place}: ICBL must be deeper than in the layer above")
        if water < 0 or water > 1:
            raise InputError(f"{place}: SH2O is {water:g}, but must lie between 0 and 1")
    return bottoms, dict(zip(("SH2O", "SNH4", "SNO3"), columns, strict=True))
