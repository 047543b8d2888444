"""report.html: one file that needs no network and runs no script."""

from collections.abc import Callable, Mapping

import jinja2
import pandas as pd

from plantjax.report import (
    checks,
    comparison,
    curves,
    em_trace,
    forecasts,
    groups,
    hindcasts,
    organs,
    parameters,
    populations,
    posterior,
    predictive,
    sensitivity,
    trees,
    validation,
    words,
)
from plantjax.report.drawing import COLOURS, image
from plantjax.report.view import Section, View

SECTIONS: tuple[Callable[[View], Section | None], ...] = (
    trees.drawings,
    trees.laws,
    trees.transitions,
    trees.zones,
    trees.selection,
    sensitivity.indices,
    sensitivity.ranking,
    hindcasts.by_lead,
    hindcasts.harvests,
    validation.scores,
    validation.agreement,
    validation.seasons,
    validation.folds,
    comparison.filters,
    comparison.estimators,
    forecasts.region,
    forecasts.troubles,
    forecasts.fan,
    forecasts.harvest,
    curves.agreement,
    populations.plants,
    populations.harvest,
    groups.ranked,
    curves.measured,
    parameters.estimates,
    parameters.peaks,
    populations.comparisons,
    populations.effects,
    populations.predictive_check,
    organs.sinks,
    organs.production,
    validation.protocol,
    posterior.learning,
    posterior.pairs,
    curves.unmeasured,
    checks.residuals,
    predictive.prior_check,
    predictive.posterior_check,
    predictive.leave_one_out,
    posterior.traces,
    populations.iterations,
    em_trace.trace,
    parameters.profiles,
    parameters.starts,
    checks.health,
    checks.provenance,
)
"""The page from top to bottom. A function returns None if the result has nothing for it."""

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("plantjax.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(summary: words.Summary, tables: Mapping[str, pd.DataFrame], draws: object = None) -> str:
    """The page for a result."""
    view = View(
        summary, tables, None if "each" in summary else draws
    )  # many posteriors are not one
    return _TEMPLATES.get_template("page.html").render(
        summary=summary,
        sections=[section for build in SECTIONS if (section := build(view))],
        words=words,
        image=image,
        colours=COLOURS,
    )
