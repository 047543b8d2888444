"""WOFOST on a real variety trial, with effects of the cultivar and of the site-year.

`PLANTJAX_REFERENCE_DATA` names the folder of the data: five potato cultivars with ample water and
nitrogen, at two Dutch sites in two years (Ten Den et al. 2024, doi:10.7910/DVN/1LC6W7).
"""

import time

import plantjax as pj
from benchmarks import wofost_trials
from benchmarks.harness import Row, reference_data

STUDY = True
_RANDOM = {"random": {"law": "lognormal", "by": ["cultivar", "site:year"]}}


def problem() -> pj.Problem:
    """A unit is a cultivar in a site-year, and its three plots are replicates."""
    plots = wofost_trials.potato_plots()
    plots["unit"] = plots["cultivar"] + " " + plots["site"] + " " + plots["year"]
    return pj.Problem(
        "wofost",
        plots[["date", "LAI", "WLV", "TWSO", "unit"]],
        units=plots[["unit", "cultivar", "site", "year", "start", "weather"]].drop_duplicates(),
        parameter_files=[f"{reference_data()}/wofost/crops/potato.yaml:Potato_701"],
        parameters=wofost_trials.POTATO
        | {"TSUM2": wofost_trials.POTATO["TSUM2"] | _RANDOM, "AMAXTB": {"factor": _RANDOM}},
        errors=wofost_trials.ERRORS["potato"],
        harvest="TWSO",
    )


def run() -> list[Row]:
    began = time.perf_counter()
    result = pj.fit(problem(), reference="Fontane")
    rows = [Row("potato with cultivar and site-year effects", time.perf_counter() - began)]
    for own in result.variance_components.itertuples():
        note = f"{own.lower:.3f} to {own.upper:.3f}, {own.status}"
        rows.append(Row(f"{own.parameter} by {own.grouping}", own.sd, unit="sd", note=note))
    for own in result.effect_contrasts.itertuples():
        case, note = f"{own.parameter}, {own.level}", f"{own.lower:.2f} to {own.upper:.2f}"
        rows.append(Row(case, own.estimate, unit=f"× {own.reference}", note=note))
    return rows
