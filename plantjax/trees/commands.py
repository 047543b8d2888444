"""Fitting a hidden Markov tree, labelling trees by a saved one, and simulating from it."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from plantjax import methods
from plantjax.core.exceptions import InputError
from plantjax.problem.config import ConfigError
from plantjax.results.publishing import criteria
from plantjax.results.result import Result, load_result
from plantjax.runtime.compiling import stopwatch
from plantjax.runtime.jobs import compile_ahead
from plantjax.ssm.inference_problem import Progress
from plantjax.ssm.outcome import Finding, Outcome
from plantjax.trees import decoding, estimating
from plantjax.trees.config import TreeConfig
from plantjax.trees.emissions import LOG_ZERO, MIN_PROBABILITY, CategoricalEmission
from plantjax.trees.fitting import em, scores
from plantjax.trees.forest import ROOT
from plantjax.trees.model import TreeInferenceProblem, TreeModels
from plantjax.trees.results import publish_trees
from plantjax.trees.saved_models import read_model, saved_categories
from plantjax.trees.specification import TreeSpecification

Start = Result | Mapping[str, Any] | str | os.PathLike[str] | None
"""A fit, its folder, or `initial`, `transitions` and `attributes` in a dict."""


def fit(spec: TreeSpecification, config: TreeConfig, start: Start, progress: Progress) -> Result:
    """EM, and then any other method from EM's optimum."""
    inference, tree, name = spec.inference, config.tree, config.fit.method
    options = methods.named("trees", name).select(dict(config.fit))
    options = {key: value for key, value in options.items() if value and key != "starts"}
    for attribute, column in zip(inference.names, inference.values.T, strict=True):
        if np.isnan(column).all():
            raise ConfigError(f"tree.attributes.{attribute}", "no vertex has a value of it")
    if inference.measured < max(tree.states):
        raise ConfigError("tree.states", f"there are only {inference.measured} measured vertices")
    given = None if start is None else read_model(_saved(start), inference)
    if given and given.states not in tree.states:
        raise ConfigError("tree.states", f"the model to start from has {given.states} states")
    priors = {key: entry.prior for key, entry in config.parameters.items()}
    with stopwatch() as timing:
        compile_ahead(*estimating.first_calls(name, inference, tree.states))
        found = em(
            inference,
            tree.states,
            criterion=tree.criterion,
            seed=config.seed,
            starts=config.fit.starts,
            given=given,
            progress=progress,
        )
        model, decoded, outcome = estimating.finish(
            name, inference, found, priors, seed=config.seed, progress=progress, **options
        )
    scored = scores(inference, found.model, found.decoded)
    aicc = criteria(scored["log_likelihood"], scored["parameters"], inference.measured)["aicc"]
    extras = {
        "aicc": aicc,
        "bic": scored["bic"],
        "icl": scored["icl"],
        "criterion": tree.criterion,
        "selection": found.candidates,
        "test": found.test,
    }
    return publish_trees(
        spec, config, inference, model, decoded, outcome, "fit", name, timing, extras
    )


def filter(spec: TreeSpecification, config: TreeConfig, start: Start, progress: Progress) -> Result:
    """Label the vertices by a model that stays as it is."""
    progress("labelling", 0, None)
    with stopwatch() as timing:
        inference, model, findings = with_saved_model(spec, start)
        decoded = decoding.decode(inference, model)
    outcome = Outcome(
        log_likelihood=decoded.log_likelihood, log_likelihood_se=0.0, findings=findings
    )
    return publish_trees(
        spec, config, inference, model, decoded, outcome, "filter", "viterbi", timing
    )


def simulate(
    spec: TreeSpecification, config: TreeConfig, start: Start, progress: Progress
) -> Result:
    """Draw states and attributes on the same forest. What was missing stays missing."""
    progress("simulating", 0, None)
    saved, inference = _saved(start), spec.inference
    read_model(saved, inference)  # to refuse a faulty one before its categories are taken
    laws = tuple(
        CategoricalEmission(saved_categories(saved["attributes"][name]))
        if isinstance(law, CategoricalEmission)
        else law
        for name, law in zip(inference.names, inference.laws, strict=True)
    )
    inference = dataclasses.replace(inference, laws=laws)
    model = read_model(saved, inference)
    with stopwatch() as timing:
        states, values = decoding.simulate(
            spec.inference, laws, model, np.random.default_rng(config.seed)
        )
    unmeasured = np.isnan(inference.values)
    inference = dataclasses.replace(
        inference, values=np.where(unmeasured & ~unmeasured.all(0), np.nan, values)
    )
    return publish_trees(
        spec, config, inference, model, states, Outcome(), "simulate", "simulate", timing
    )


COMMANDS = {"fit": fit, "filter": filter, "simulate": simulate}


def with_saved_model(
    spec: TreeSpecification, start: Start
) -> tuple[TreeInferenceProblem, TreeModels, list[Finding]]:
    """The problem and a saved model. A value that no state can emit counts as missing."""
    inference, findings = spec.inference, []
    model = read_model(_saved(start), inference)
    values = inference.values.copy()
    for j, (name, law, column) in enumerate(
        zip(inference.names, inference.laws, inference.columns, strict=True)
    ):
        best = decoding.log_densities(inference, model, j, np.ravel(column.values)).max(1)
        if isinstance(law, CategoricalEmission):
            is_impossible = best <= math.log(2 * MIN_PROBABILITY)
        else:
            is_impossible = best == LOG_ZERO
        unseen = is_impossible[column.code] & ~np.isnan(values[:, j])
        if unseen.any():
            first = values[unseen, j][0]
            shown = (
                law.categories[int(first)] if isinstance(law, CategoricalEmission) else f"{first:g}"
            )
            findings.append(
                Finding(
                    f"No state of the model can give {name} = {shown[:40]}. Such values, at "
                    f"{unseen.sum():,} vertices, were taken as missing; fit again to include them."
                )
            )
            values[unseen, j] = np.nan
    ordered = not model.matrices[:ROOT].all()
    if findings or ordered != inference.ordered:
        inference = dataclasses.replace(inference, values=values, ordered=ordered)
    return inference, model, findings


def _saved(start: Start) -> Mapping[str, Any]:
    if start is None:
        raise InputError("this needs a fitted tree model: give --from DIR (start_from in Python)")
    if isinstance(start, str | os.PathLike):
        start = load_result(start)
    if not isinstance(start, Result | Mapping):
        raise InputError(f"start_from: expected a fit, its folder or a dict, not {start!r}")
    return start.summary if isinstance(start, Result) else start
