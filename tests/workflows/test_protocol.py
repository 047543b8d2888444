"""The protocol that chooses parameters group by group, against least squares."""

import numpy as np
import pandas as pd
import pytest
from trend import LINE, harvests, line

import plantjax as pj

GROUPS = [
    {"outputs": "size", "parameters": "level", "candidates": ["slope", "bend"]},
    {"outputs": "mass", "parameters": "ratio", "candidates": "offset"},
]


def both(table):
    parameters = {name: {} for name in ("level", "slope", "bend", "ratio", "offset")}
    errors = {"size": "normal", "mass": "normal"}
    return line(table, parameters, errors=errors, outputs=None, fit={"groups": GROUPS})


def aicc(squares, count, estimated):
    deviance = count * (np.log(2 * np.pi * squares / count) + 1)
    return deviance + 2 * estimated * count / (count - estimated - 1)


def test_the_protocol_keeps_a_candidate_only_if_the_aicc_falls(tmp_path):
    table = harvests(4)
    fit = pj.fit(both(table))
    fits = [np.polyfit(table.time, table["size"], degree, full=True) for degree in (1, 2)]
    size = np.polyval(fits[0][0], table.time)
    squares = [
        24 * np.var(table["size"] - table.time),
        *(found[1][0] for found in fits),
        *(np.linalg.lstsq(np.vander(size, 2)[:, :k], table.mass)[1][0] for k in (1, 2)),
    ]
    steps = fit.protocol
    assert steps.estimated.tolist() == [2, 3, 4, 2, 3]
    # The second group is conditional on the first, whose estimates are exact to 1e-4 log units.
    np.testing.assert_allclose(steps.aicc, aicc(np.array(squares), 24, steps.estimated), atol=0.02)
    assert steps.kept.tolist() == [True, True, False, True, True]
    assert fit.summary["fixed"]["bend"]["value"] == 0
    errors = {"size": "normal", "mass": "normal"}
    plain = pj.fit(line(table, LINE | {"ratio": {}, "offset": {}}, errors=errors, outputs=None))
    for name in ("estimates", "covariance", "residuals"):
        pd.testing.assert_frame_equal(fit.tables[name], plain.tables[name], rtol=0.01, atol=1e-4)
    assert "How the parameters were chosen" in fit.save(tmp_path).read_text()


@pytest.mark.slow
def test_each_fold_makes_the_protocols_choices_without_the_unit_that_it_predicts():
    table = harvests(3)
    table.loc[table.unit == "d", "time"] += 4
    table.loc[table.unit == "d", "size"] = 12 + table.time**2
    folds = pj.evaluate(both(table)).folds.set_index("without")
    assert "bend" in pj.fit(both(table)).values
    blind = pj.fit(both(table[table.unit != "d"])).values
    assert "bend" not in blind
    assert folds.loc["d"].dropna()[3:].to_dict() == pytest.approx(blind, rel=1e-3)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"outputs": "sise"}, "group 1: unknown measured output 'sise'; did you mean 'size'"),
        ({"outputs": "size", "candidates": "bend"}, "bend is fixed; give it a table"),
        ({"outputs": "size", "candidates": "slop"}, "did you mean 'slope'"),
        ({"outputs": "size", "parameters": "slope", "candidates": "slope"}, "named twice"),
        ({"outputs": "size", "candidates": "error.size.sd"}, "sizes a noise"),
        ({"parameters": "slope"}, "outputs: this key is required"),
    ],
)
def test_bad_groups(group, message):
    with pytest.raises(pj.InputError, match=message):
        pj.fit(line(harvests(), fit={"groups": [group]}))
