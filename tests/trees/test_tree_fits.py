from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from forest_makers import model_of, random_forest
from scipy import stats

import plantjax as pj
from plantjax.trees import counts, emissions, search
from plantjax.trees.decoding import simulate
from plantjax.trees.em import ROUND, iterate, side_by_side
from plantjax.trees.files.plants import from_mtg
from plantjax.trees.forest import Forest
from plantjax.trees.model import TreeInferenceProblem, joined
from plantjax.trees.outliers import _outliers
from plantjax.trees.starts import random_models, shifted

pytestmark = pytest.mark.slow

INITIAL = [0.6, 0.3, 0.1]
SUCCESSOR = np.array([[0.75, 0.2, 0.05], [0.05, 0.75, 0.2], [0.1, 0.1, 0.8]])
LATERAL = np.array([[0.2, 0.5, 0.3], [0.1, 0.2, 0.7], [0.3, 0.4, 0.3]])
LENGTH = {"mean": [0, 3, 6], "sd": [1, 0.8, 1.2]}
KIND = {"probabilities": [[0.8, 0.2], [0.3, 0.7], [0.5, 0.5]]}
ATTRIBUTES = {"length": "normal", "<b>kind</b>": "categorical"}


def simulated(seed, size=3000, lateral=LATERAL):
    random = np.random.default_rng(seed)
    forest = random_forest(size, np.random.default_rng(0), roots=30)
    inference = TreeInferenceProblem(
        forest,
        np.ones((size, 2)),
        ("a", "b"),
        (emissions.NormalEmission(), emissions.CategoricalEmission(("0", "1"))),
    )
    states, values = simulate(
        inference, inference.laws, model_of(INITIAL, SUCCESSOR, lateral, LENGTH, KIND), random
    )
    columns = {
        "id": np.arange(size),
        "parent": np.where(forest.parent < 0, np.nan, forest.parent),
        "edge": np.where(forest.lateral, "+", "<"),
        "length": np.where(random.random(size) < 0.1, np.nan, values[:, 0]),
        "<b>kind</b>": np.array(["=1+1", "spur"])[values[:, 1].astype(int)],
        "truth": states,
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def forest():
    return simulated(1)


@pytest.fixture(scope="module")
def problem(forest):
    return pj.TreeProblem(forest, ATTRIBUTES, states=[2, 3, 4], samples=3)


@pytest.fixture(scope="module")
def fit(problem):
    return pj.fit(problem, starts=8)


def test_bic_finds_the_states_and_the_two_matrices_are_recovered(fit, forest):
    assert (fit.summary["states"], fit.converged, fit.warnings) == (3, True, [])
    assert fit.bic == pytest.approx((2 + 12 + 6 + 3) * np.log(3000) - 2 * fit.log_likelihood)
    order = np.argsort(fit.summary["attributes"]["length"]["mean"])
    for kind, truth in (("successor", SUCCESSOR), ("lateral", LATERAL)):
        for (i, j), chance in np.ndenumerate(truth):
            row = fit.summary["parameters"][f"{kind}[{order[i] + 1},{order[j] + 1}]"]
            assert row["estimate"] == fit.summary["transitions"][kind][order[i]][order[j]]
            assert abs(row["estimate"] - chance) < 3 * row["sd"] < 0.11
    assert (order[forest["truth"]] + 1 == fit.states["state"]).mean() > 0.88
    assert fit.summary["test"]["degrees_of_freedom"] == 6
    assert fit.summary["test"]["p_value"] < 1e-50
    assert (
        fit.summary["ruptures"]["lateral"]["rate"]
        > 0.7
        > 0.3
        > fit.summary["ruptures"]["successor"]["rate"]
    )


def test_zones_are_the_connected_sets_of_one_state(fit, problem):
    table, parent = fit.states, problem.inference.forest.parent
    child, parent = np.flatnonzero(parent >= 0), parent[parent >= 0]
    state, zone = table["state"].to_numpy(), table["zone"].to_numpy()
    np.testing.assert_array_equal(zone[child] == zone[parent], state[child] == state[parent])
    assert len(fit.zones) == 30 + table["rupture"].sum() == zone.max()
    assert fit.zones["size"].tolist() == table["zone"].value_counts().sort_index().tolist()
    assert (fit.state_samples["sample_3"] == state).mean() > 0.8


def test_other_data_of_the_same_shape_compile_nothing_and_equal_matrices_pass_the_test(fit):
    same = pj.TreeProblem(simulated(2, lateral=SUCCESSOR), ATTRIBUTES, states=3)
    again = pj.fit(same, starts=8, seed=5)
    assert again.timing["compile"] == 0
    assert again.summary["test"]["p_value"] > 0.05


@pytest.mark.parametrize("seed", range(3))
def test_dropping_starts_saves_iterations_and_keeps_the_best(fit, problem, seed):
    inference, random = problem.inference, np.random.default_rng(seed)
    models = joined([random_models(inference, 3, 8, random) for _ in range(4)])
    runs = search.screened(inference, models)
    for _ in range(5):
        models, history = iterate(inference, models, side_by_side(inference, 3))
    assert len(runs.iterations) == 32
    assert runs.iterations.sum() < 32 * 5 * ROUND
    assert runs.log_likelihood[0] == pytest.approx(history[-1].max(), abs=search.SAME_MAXIMUM)
    assert sorted(runs.origin) == list(range(32))


def test_changed_copies_of_a_start_do_not_count_as_other_starts_that_agree(fit):
    values = fit.starts["log_likelihood"]
    assert (values > values.max() - search.SAME_MAXIMUM).sum() > 8
    assert 1 < fit.summary["diagnostics"]["starts_at_best"] <= 8


def test_a_saved_model_labels_and_simulates_other_trees(fit, forest, problem, tmp_path):
    page = fit.save(tmp_path / "fit").read_text()
    assert "<b>kind</b>" not in page
    assert all(
        title in page for title in ("The trees", "Zones", "How many states?", "&lt;b&gt;kind")
    )
    assert pj.load_result(tmp_path / "fit") == fit
    assert fit.plot().axes
    shuffled = pj.TreeProblem(
        forest.sample(frac=1, random_state=0), dict(reversed(ATTRIBUTES.items()))
    )
    labels = pj.filter(shuffled, start_from=tmp_path / "fit")
    assert labels.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-8)
    assert dict(labels.states[["id", "state"]].to_numpy()) == dict(
        fit.states[["id", "state"]].to_numpy()
    )

    pj.simulate(problem, start_from=fit, seed=3).vertices.to_csv(
        tmp_path / "drawn.csv", index=False
    )
    drawn = pj.filter(pj.TreeProblem(tmp_path / "drawn.csv", ATTRIBUTES), start_from=fit)
    assert drawn.log_likelihood == pytest.approx(fit.log_likelihood, rel=0.02)


def test_a_value_that_the_model_never_saw_counts_as_missing(fit, forest):
    def labelled(value):
        changed = forest.assign(
            **{"<b>kind</b>": forest["<b>kind</b>"].mask(forest["id"] == 5, value)}
        )
        return pj.filter(pj.TreeProblem(changed, ATTRIBUTES), start_from=fit)

    strange = labelled("thorn")
    assert "thorn" in strange.warnings[0]
    assert strange.log_likelihood == pytest.approx(labelled("").log_likelihood, abs=1e-9)


def test_the_gradient_equals_finite_differences(fit, problem):
    likelihood = jax.jit(jax.value_and_grad(partial(problem.log_likelihood, fit)))
    values = {"length.sd": np.array([1.0, 2, 3]), "lateral": LATERAL}
    direction = {"length.sd": np.array([1.0, -2, 0.5]), "lateral": SUCCESSOR - LATERAL}
    above, below = (
        likelihood({k: values[k] + step * direction[k] for k in values})[0]
        for step in (1e-5, -1e-5)
    )
    slope = sum((likelihood(values)[1][k] * direction[k]).sum() for k in values)
    assert float(slope) == pytest.approx(float(above - below) / 2e-5, rel=1e-6)


def test_visible_states_give_textbook_errors_an_empty_row_and_no_collapse():
    random = np.random.default_rng(3)
    parent = np.append(np.full(100, -1), np.arange(300) % 100)
    tied = np.append(np.zeros(100), random.random(300) < 0.3)
    length = np.where(tied, 100, random.normal(0, 1, 400).round(1))
    table = pd.DataFrame(
        {"id": range(400), "parent": parent, "edge": np.where(parent < 0, "", "+")}
    )
    fit = pj.fit(pj.TreeProblem(table.assign(x=length), {"x": "normal"}, states=2), starts=8)
    rows, share = fit.summary["parameters"], tied[100:].mean()
    assert rows["lateral[1,2]"]["estimate"] == pytest.approx(share)
    assert rows["lateral[1,2]"]["sd"] == pytest.approx(np.sqrt(share * (1 - share) / 300), rel=1e-4)
    assert rows["x.mean[1]"]["sd"] == pytest.approx(
        length[tied == 0].std() / (tied == 0).sum() ** 0.5, rel=1e-4
    )
    assert (rows["lateral[2,1]"]["status"], rows["lateral[2,1]"]["estimate"]) == ("no data", 0.5)
    assert rows["x.sd[2]"]["estimate"] == pytest.approx(0.05)
    assert "one repeated value" in fit.warnings[0]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (partial(pj.fit, method="saem"), "unknown method for trees"),
        (partial(pj.fit, profile=True), "no option `profile`"),
        (partial(pj.filter), "needs a fitted tree model"),
        (partial(pj.filter, start_from={"rue": 1}), "not that of a hidden Markov tree"),
        (
            partial(pj.filter, start_from={"initial": [0.5], "transitions": {}, "attributes": {}}),
            "add up to 1",
        ),
    ],
)
def test_a_call_that_cannot_work_is_refused(problem, call, cause):
    with pytest.raises(pj.InputError, match=cause):
        call(problem)


@pytest.mark.parametrize(
    ("ordered", "chosen"),
    [
        (
            True,
            (
                emissions.GammaEmission(),
                emissions.LognormalEmission(),
                emissions.BernoulliEmission(),
            ),
        ),
        (False, (counts.BestCountEmission(),)),
        (
            True,
            (
                counts.BinomialEmission(),
                counts.NegativeBinomialEmission(1),
                counts.PoissonEmission(),
            ),
        ),
    ],
)
def test_em_never_lowers_the_likelihood(ordered, chosen):
    random = np.random.default_rng(5)
    values = 1.0 + random.poisson(random.choice([0.3, 4, 15], 300)[:, None], (300, len(chosen)))
    values = np.where(
        [isinstance(law, emissions.BernoulliEmission) for law in chosen], values > 3, values
    )
    values[random.random(values.shape) < 0.2] = np.nan
    inference = TreeInferenceProblem(
        random_forest(300, random), values, ("x",) * len(chosen), chosen, ordered=ordered
    )
    for shared in (False, True):
        models, history = random_models(inference.sharing(shared), 3, 8, random), []
        for _ in range(12):
            models, reached = iterate(inference.sharing(shared), models)
            history += list(np.asarray(reached))
        assert np.diff(history, axis=0).min() > -1e-8
        assert (history[-1] > history[0] + 1).all()
        assert ((models.matrices[0] == models.matrices[1]).all()) == shared
        assert (np.tril(np.moveaxis(models.matrices[:2], -1, 0), -1) == 0).all() == ordered


def test_each_shift_is_tried_one_lower_and_one_higher():
    forest = random_forest(5, np.random.default_rng(0))
    inference = TreeInferenceProblem(forest, np.ones((5, 1)), ("x",), (counts.BestCountEmission(),))
    law = {"mean": [0.5, 6], "dispersion": [-1 / 3, 0.4], "shift": [0, 4]}
    (copies,) = shifted(inference, model_of([1, 0], np.eye(2), np.eye(2), law))
    moved = copies.emissions[0]
    assert moved["shift"].T.tolist() == [[0, 4], [0, 3], [1, 4], [0, 5]]
    assert moved["dispersion"][0].tolist() == [0, -1 / 3, 0, -1 / 3]
    assert (moved["mean"] > moved["shift"]).all()
    assert copies.matrices.all()


@pytest.mark.parametrize(
    ("exact", "shift", "sign"),
    [
        (stats.nbinom(3, 0.4, loc=2), 2, 1),
        (stats.binom(9, 0.4, loc=1), 1, -1),
        (stats.nbinom(0.7, 0.2), 0, 1),
        (stats.nbinom(2000, 0.96), 0, 1),
    ],
)
def test_revisions_recover_a_count_distribution_from_its_probabilities(exact, shift, sign):
    values, law = np.arange(200.0)[:, None, None], counts.BestCountEmission()
    column = emissions.AttributeColumn(values, np.ones_like(values), code=None, resolution=0)
    found = {"mean": exact.mean(), "dispersion": 0.0, "shift": 0.0}
    found = {name: np.full((1, 1), value) for name, value in found.items()}
    for _ in range(4):
        found = law.revise(found, column, exact.pmf(values))
    assert (found["shift"].item(), np.sign(found["dispersion"].item())) == (shift, sign)
    np.testing.assert_allclose(np.exp(law.log_density(found, values)), exact.pmf(values), atol=1e-4)


@pytest.mark.parametrize("shape", ["bushy", "chain", "star"])
def test_a_sample_keeps_the_links_of_its_vertices(shape):
    random, vertex = np.random.default_rng(0), np.arange(4000)
    parent = {"chain": vertex - 1, "star": np.minimum(vertex - 1, 0)}.get(shape)
    forest = random_forest(4000, random, 50) if parent is None else Forest(parent, vertex % 2 > 0)
    sample, kept = forest.sample(500, random)
    linked = sample.parent >= 0
    assert len(set(kept)) == len(sample.order) == 500
    assert linked.mean() > 0.9
    np.testing.assert_array_equal(kept[sample.parent[linked]], forest.parent[kept[linked]])
    np.testing.assert_array_equal(sample.edge[linked], forest.edge[kept[linked]])


def test_two_outliers_with_one_value_come_before_a_lone_worse_one():
    values = np.append(np.random.default_rng(0).normal(size=997), [3.6, 3.6, -4.5])[:, None]
    forest = Forest(np.full(1000, -1), np.zeros(1000, bool))
    inference = TreeInferenceProblem(forest, values, ("x",), (emissions.NormalEmission(),))
    model = model_of([1], [[1]], [[1]], {"mean": [0], "sd": [1]})
    vertices, _, gains = _outliers(inference, model, np.zeros(1000, int))
    assert vertices[0] == 999
    assert vertices[gains.argmax()] in (997, 998)


def test_a_large_forest_finds_a_state_and_an_attribute_that_its_sample_lacks():
    forest = random_forest(9000, random := np.random.default_rng(0), roots=100)
    laws = emissions.NormalEmission(), counts.BestCountEmission()
    values = np.stack([random.normal(8 * (forest.depth % 2)), np.full(9000, np.nan)], axis=1)
    sampled = forest.sample(2000, np.random.default_rng(0))[1]
    outside = random.permutation(np.setdiff1d(np.arange(9000), sampled))
    values[outside[:20], 0] = random.normal(30, 1, 20)
    values[outside[:500], 1] = random.poisson(4, 500)
    inference = TreeInferenceProblem(forest, values, ("x", "y"), laws)
    assert inference.is_large
    assert np.isnan(inference.sample.values[:, 1]).all()
    runs = search.search(inference, 3, 32, random)
    means = np.sort(runs.models.emissions[0]["mean"][:, 0])
    np.testing.assert_allclose(means, [0, 8, values[outside[:20], 0].mean()], atol=0.05)


def fuji(reference_data, law, **tree):
    attributes = {"NbInternode": law, "ASNbComponents": "categorical"}
    return pj.TreeProblem(reference_data / "trees/mtg_fuji_42_47.txt", attributes, **tree)


def test_fuji_under_a_fixed_model(reference_data):
    matrix, size, chance = [[0.4, 0.6], [0.25, 0.75]], np.array([2.5, 0.5]), np.array([0.2, 0.4])
    counted = {"mean": 1 + size * (1 - chance) / chance, "dispersion": 1 / size, "shift": [1, 1]}
    table = [[0.6, 0.3, 0.09, 0.01], [0.7, 0.28, 0.015, 0.005]]
    model = {
        "initial": [0.3, 0.7],
        "transitions": {"successor": matrix, "lateral": matrix},
        "attributes": {
            "NbInternode": {"law": "negative_binomial", **counted},
            "ASNbComponents": {
                "law": "categorical",
                "categories": [1, 2, 3, 4],
                "probabilities": table,
            },
        },
    }
    run = pj.filter(fuji(reference_data, "negative_binomial"), start_from=model)
    assert run.log_likelihood == pytest.approx(-17664.57687, abs=1e-5)
    assert run.summary["viterbi_log_joint"] == pytest.approx(-18042.65337, abs=1e-5)


def test_states_are_written_back_into_the_mtg(tmp_path):
    model = {
        "initial": [1, 0],
        "transitions": dict.fromkeys(["successor", "lateral"], [[0.5, 0.5]] * 2),
        "attributes": {"flowering": {"law": "bernoulli", "probability": [0, 1]}},
    }
    source = Path(__file__).parents[2] / "configs/apple/apple.mtg"
    run = pj.filter(pj.TreeProblem(source, {"flowering": {"is": "I"}}, scale=2), start_from=model)
    assert run.drawing["measured"].all()
    run.save(tmp_path)
    plants = from_mtg((tmp_path / "states.mtg").read_text(), "states.mtg")
    expected = np.select([plants.classes == "U", plants.classes == "I"], [1, 2], np.nan)
    np.testing.assert_array_equal(plants.table.numbers("hidden_state"), expected)


def test_fuji_reaches_the_reference_peaks_by_default(reference_data):
    # OpenAlea reaches −12590.5. A search that does not move the shifts often ends below −12330.
    assert pj.fit(pj.load(reference_data / "trees/fuji.toml")).log_likelihood >= -12300
    law = {"law": "negative_binomial", "shift": 1}
    assert (
        pj.fit(fuji(reference_data, law, states=4, transitions="shared")).log_likelihood >= -13537.4
    )


def test_the_shared_methods_confirm_em_on_wij10(reference_data):
    attributes = {
        "internodes": {"count": ["E", "C", "B"], "law": "negative_binomial", "shift": 1},
        "flowering": {"is": "I"},
        "length": {"from": "longueur", "law": "lognormal"},
    }
    priors = {"length.median[1]": {"prior": "uniform(1, 20000)"}}
    path = reference_data / "trees/wij10.mtg"
    problem = pj.TreeProblem(path, attributes, scale=3, states=3, parameters=priors)
    em, mle = pj.fit(problem, starts=16), pj.fit(problem, "mle", starts=16)
    assert em.converged
    assert mle.converged
    assert mle.log_likelihood == pytest.approx(em.log_likelihood, abs=1e-4)
    np.testing.assert_allclose(
        mle.estimates["estimate"], em.estimates["estimate"], rtol=1e-3, atol=1e-3
    )
    posterior = pj.fit(problem, "nuts", starts=16)
    assert posterior.converged
    assert float(posterior.draws["prior"]["length.median"][0, :, 0].mean()) == pytest.approx(
        1e4, rel=0.05
    )
    np.testing.assert_allclose(posterior.samples.filter(like="lateral[1,").sum(axis=1), 1)
    for name in ("internodes.mean[2]", "length.median[2]", "lateral[2,1]"):
        row = posterior.summary["parameters"][name]
        assert abs(row["estimate"] - em.values[name]) < row["sd"]
        assert row["sd"] == pytest.approx(em.summary["parameters"][name]["sd"], rel=0.3)


def test_where_em_crawls_the_fit_is_finished_and_checked_by_values(monkeypatch):
    random = np.random.default_rng(5)
    zone = np.minimum(random.geometric(0.3, (150, 8)).clip(1, 2).cumsum(1) // 5, 2)
    table = pd.DataFrame({"id": range(zone.size), "edge": "<"})
    table["parent"] = (table.id - 1).where(table.id % 8 > 0).astype("Int64")
    table["leaves"] = random.poisson(np.array([12, 7, 3])[zone.ravel()])
    problem = pj.TreeProblem(table, {"leaves": "poisson"}, states=4, ordered=True)
    patient = pj.fit(problem)
    monkeypatch.setattr("plantjax.trees.search.MAX_ITERATIONS", 60)
    hurried = pj.fit(problem)
    assert hurried.starts.status[0] == "stopped early"
    assert patient.converged
    assert hurried.converged
    assert hurried.log_likelihood == pytest.approx(patient.log_likelihood, abs=0.05)
