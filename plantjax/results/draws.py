"""draws.nc: a sampler's draws as an xarray DataTree, in the groups that ArviZ expects."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from plantjax.core.parameter_ids import ParameterId
from plantjax.ssm.outcome import PosteriorDraws

_SAMPLE = ("chain", "draw")


def draws_tree(
    names: Sequence[str], draws: PosteriorDraws, observations: pd.DataFrame | None
) -> xr.DataTree:
    """With `observations`, the table of observed values, it has the predictive groups too."""
    groups = {"posterior": _parameters(names, draws.values)}
    if draws.stats:
        groups["sample_stats"] = _numbered({name: (_SAMPLE, s) for name, s in draws.stats.items()})
    groups["prior"] = _parameters(names, draws.prior()[None])
    if observations is not None and draws.replicates:
        kept, log_likelihood, posterior, prior = draws.replicates()
        labels = {
            "unit": observations["unit"].to_numpy(object),
            "time": observations["time"].to_numpy(),
            "output": observations["output"].to_numpy(object),
            "rank": observations["rank"].fillna(0).to_numpy(int),
        }
        coords = {name: ("reading", column) for name, column in labels.items()}
        coords["reading"] = ("reading", np.arange(len(observations)))

        def by_observation(table: np.ndarray) -> xr.Dataset:
            return _numbered({"value": ((*_SAMPLE, "reading"), table)}).assign_coords(coords)

        groups["posterior_predictive"] = by_observation(posterior).assign_coords(draw=kept)
        groups["log_likelihood"] = by_observation(log_likelihood).assign_coords(draw=kept)
        groups["prior_predictive"] = by_observation(prior[None])
        observed = {"value": ("reading", observations["value"].to_numpy())}
        groups["observed_data"] = xr.Dataset(observed, coords)
    for group in groups.values():
        group.attrs["inference_library"] = "plantjax"
    return xr.DataTree.from_dict(groups)


def by_name(group: Any) -> dict[str, np.ndarray]:
    """A group of parameters as arrays [chains, draws], named as the estimates are."""
    found = {}
    for variable in group.data_vars.values():
        name = variable.attrs["parameter"]
        if variable.ndim == 2:
            found[name] = variable.to_numpy()
            continue
        levels = zip(variable[variable.dims[2]].to_numpy(), variable.to_numpy().T, strict=True)
        found |= {ParameterId(name, level=level).name: table.T for level, table in levels}
    return found


def write_draws(tree: xr.DataTree, path: Path) -> None:
    # Through memory, so that a full disk is an ordinary OSError and not one inside HDF5.
    path.write_bytes(tree.to_netcdf(engine="h5netcdf"))


def open_draws(path: Path) -> xr.DataTree:
    with xr.open_datatree(path, engine="h5netcdf") as tree:
        return tree.load()


def _parameters(names: Sequence[str], values: np.ndarray) -> xr.Dataset:
    """A variable for each parameter. Levels, as in `emergence[north]`, become a dimension."""
    members: dict[tuple[str, bool], dict[str, int]] = {}
    for place, own in enumerate(map(ParameterId.parse, names)):
        members.setdefault((own.parameter, bool(own.brackets)), {})[own.brackets[1:-1]] = place
    variables: dict[str, tuple] = {}
    coords = {}
    for (parameter, levelled), places in members.items():
        key, attrs = parameter.replace("/", "_"), {"parameter": parameter}  # netCDF forbids "/"
        while key in variables or key in _SAMPLE:
            key += "_"
        own = values[..., list(places.values())]
        if levelled:
            coords[f"{key}_level"] = np.array(list(places), object)
            variables[key] = ((*_SAMPLE, f"{key}_level"), own, attrs)
        else:
            variables[key] = (_SAMPLE, own[..., 0], attrs)
    return _numbered(variables).assign_coords(coords)


def _numbered(variables: dict[str, tuple]) -> xr.Dataset:
    dataset = xr.Dataset(variables)
    return dataset.assign_coords({axis: np.arange(dataset.sizes[axis]) for axis in _SAMPLE})
