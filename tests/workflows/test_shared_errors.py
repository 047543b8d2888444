import numpy as np
import pytest
from scipy.stats import f_oneway

import plantjax as pj
from benchmarks.trial_totals import grown
from plantjax.workflows.shared_errors import analysis_of_variance


@pytest.mark.parametrize("seed", range(5))
def test_the_f_test_is_scipys_on_unbalanced_levels(seed):
    random = np.random.default_rng(seed)
    levels = random.choice(np.array(list("abcd"), object), 30)
    values = random.normal(1e3, 1, 30) + (levels == "a")
    theirs = f_oneway(*(values[levels == level] for level in set(levels)))
    assert analysis_of_variance(values, levels)[0] == pytest.approx(theirs.pvalue)


def test_the_design_effect_is_that_of_clusters_of_equal_size():
    random, levels = np.random.default_rng(0), np.arange(5_000).repeat(9)
    values = random.normal(size=5_000)[levels] + random.normal(size=len(levels))
    assert analysis_of_variance(values, levels)[1] == pytest.approx(1 + 8 * 0.5, rel=0.03)


def columns_named(seed, dropped=(), model_error="auto"):
    """Eight sites differ from the model, and the four blocks do not."""
    random = np.random.default_rng(seed)
    seen = grown(random, "site", 8, 4)
    seen["size"] *= random.lognormal(0, 0.03, len(seen))
    seen["block"] = seen["unit"].str[-1]
    free = {"asymptote": {}, "midpoint": 50, "scale": 12}
    table = seen.drop(columns=list(dropped))
    errors = {"size": "lognormal", "model_error": model_error}
    fit = pj.fit(pj.Problem("logistic", table, parameters=free, errors=errors))
    assert fit.summary["model_error"]["status"] == "included"
    return [text.split("'")[1] for text in fit.warnings if "in the same way" in text]


@pytest.mark.slow
def test_a_default_fit_names_the_column_by_which_units_share_their_error():
    named = [name for seed in range(20) for name in columns_named(seed)]
    assert set(named) == {"site"}
    assert len(named) >= 17  # the F test has a power of about 95% here
    assert not columns_named(0, dropped=["site"])


@pytest.mark.slow
def test_a_fit_whose_config_sets_the_model_error_names_the_column_too():
    stated = {"days": 500, "power": 1}
    assert columns_named(0, model_error=stated) == ["site"]
    assert not columns_named(0, dropped=["site"], model_error=stated)
