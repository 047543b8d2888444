"""The longitudes that a report's maps are drawn on."""

import numpy as np
import pytest
import xarray as xr

from plantjax.workflows.regions.report import _places


@pytest.mark.parametrize(
    ("given", "drawn"),
    [
        ([-70.95, -70.5, -70.05], [-70.95, -70.5, -70.05]),
        ([289.05, 289.5, 289.95], [289.05, 289.5, 289.95]),
        ([0.5, 1.5, 359.5], [0.5, 1.5, -0.5]),
        ([-179.5, 178.5, 179.5], [180.5, 178.5, 179.5]),
    ],
)
def test_longitudes_stay_as_given_unless_the_region_crosses_an_end_of_their_range(given, drawn):
    longitudes = xr.Dataset(coords={"lon": given})["lon"]
    np.testing.assert_allclose(_places(longitudes), drawn)
