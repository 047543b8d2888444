"""Training learned terms, against exact posteriors and simulated truths, and using the fit."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import plantjax as pj
from benchmarks import learned_terms as study
from plantjax.estimation.adam import gradients
from plantjax.problem.specifying import read_specification

pytestmark = pytest.mark.slow

ORIGIN, SD = 5_000.0, 0.5


class Waves(pj.Curve):
    """Linear in its parameter and its weights, so that the posterior is known exactly."""

    level: float = pj.parameter(ORIGIN)
    sizes: jax.Array = pj.learned(np.zeros(3))

    def outputs(self, time):
        return {"y": self.level + self.sizes @ jnp.cos(time * jnp.array([0.1, 1, 2]))}


def waves(model=None, **entries):
    time = np.tile(np.arange(4.0), 12)
    design = np.column_stack([np.ones(48), np.cos(np.outer(time, [0.1, 1, 2]))])
    y = design @ [ORIGIN + 3, 0.5, -1, 0.7] + SD * np.random.default_rng(0).standard_normal(48)
    data = pd.DataFrame({"unit": np.arange(48) // 4, "time": time, "y": y})
    errors = {"y": {"law": "normal", "sd": SD}, "model_error": False}
    parameters = entries or {"level": {}, "sizes": {}}
    return pj.Problem(model or Waves(), data, parameters=parameters, errors=errors), design, y


@pytest.fixture(scope="module")
def seasons():
    return study.simulated(60, 0)


@pytest.fixture(scope="module")
def fit(seasons):
    return pj.fit(study.problem(seasons))


def test_a_linear_model_has_its_exact_posterior():
    problem, design, y = waves()
    covariance = np.linalg.inv(design.T @ design / SD**2 + np.diag([0, 2, 2, 2]))
    mean, sd = covariance @ design.T @ y / SD**2, np.sqrt(np.diag(covariance))
    found = pj.fit(problem, penalty=2)
    level, sizes = found.summary["parameters"]["level"], found.responses
    assert abs([level["estimate"], *sizes["estimate"]] - mean).max() < 0.02
    # The information is a mean of 2,048 squares, so an sd has a standard error of 1.6%.
    assert [level["sd"], *(sizes["upper"] - sizes["lower"]) / 3.92] == pytest.approx(sd, rel=0.06)
    # `level` alone is five times as uncertain as a prediction, so its correlations must be kept.
    runs = pj.simulate(problem, start_from=found, runs=500).trajectories
    spread = runs[(runs["unit"] == "0") & (runs["time"] == 0)]["value"].std()
    assert spread == pytest.approx(np.sqrt(design[0] @ covariance @ design[0]), rel=0.15)


class Plane(pj.Curve):
    """Its weights start at 0, and their inputs are nearly collinear and of unlike sizes."""

    weights: jax.Array = pj.learned(np.zeros(3))

    def outputs(self, time):
        inputs = jnp.array([1, 288 + 5 * jnp.sin(time), 1e5 + 900 * jnp.cos(time)])
        return {"y": self.weights @ inputs}


def curve_problem(model, name, time, y):
    data = pd.DataFrame({"unit": np.arange(len(y)) // 8, "time": time, "y": y})
    return pj.Problem(model, data, parameters={name: {}}, errors={"y": "normal"})


@pytest.mark.parametrize("size", [1e-5, 1, 1e4])
def test_an_array_of_any_size_has_its_least_squares_fit(size):
    time = np.tile(np.arange(8.0), 12)
    design = np.column_stack([np.ones(96), 288 + 5 * np.sin(time), 1e5 + 900 * np.cos(time)])
    y = size * (design @ [-300, 2, -0.0025] + np.random.default_rng(0).standard_normal(96))
    inverse = np.linalg.pinv(design)
    exact = inverse @ y
    sd = np.std(y - design @ exact, ddof=3) * np.linalg.norm(inverse, axis=1)
    found = pj.fit(curve_problem(Plane(), "weights", time, y))
    weights = found.responses
    assert found.converged
    assert list(found.values) == ["error.y.sd"]
    assert (abs(weights["estimate"] - exact) < sd / 4).all()
    widths = 2 * stats.t.ppf(0.975, 93) * sd
    assert [*weights["upper"] - weights["lower"]] == pytest.approx(widths, rel=0.06)


def test_a_network_reaches_a_large_output_whose_mean_is_zero():
    network = eqx.nn.MLP("scalar", "scalar", 16, 1, jnp.tanh, key=jax.random.key(0))

    class Correction(pj.Curve):
        term: eqx.Module = pj.learned(network)

        def outputs(self, time):
            return {"y": self.term(time)}

    time = np.arange(240) % 8 * 1.25 + np.arange(240) // 8 / 24
    y = 1000 * np.cos(time * np.pi / 5) + 100 * np.random.default_rng(0).standard_normal(240)
    found = pj.fit(curve_problem(Correction(), "term", time, y))
    true = 1000 * np.cos(found.responses["x"] * np.pi / 5)
    assert found.values["error.y.sd"] == pytest.approx(100, rel=0.1)
    assert found.responses["estimate"].sub(true).abs().max() < 0.05 * np.ptp(true)


def test_with_the_term_held_adam_finds_the_plain_maximum():
    problem, _, y = waves(Waves(sizes=np.array([1.0, 0, 0])), level={})
    exact = (y - np.cos(0.1 * problem.observations["time"])).mean()
    found = pj.fit(problem, "adam")
    assert found.converged
    assert found.values["level"] == pytest.approx(exact, abs=1e-3)


def test_a_resumed_fit_repeats_no_training(tmp_path, monkeypatch):
    problem, calls, run = waves()[0], [], gradients.batched
    monkeypatch.setattr(gradients, "batched", lambda *a, **k: calls.append(1) or run(*a, **k))
    whole, needed = pj.fit(problem), len(calls)

    def interrupt(stage, done, total):
        if stage == "measuring the uncertainty":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), pj.checkpoint(tmp_path):
        pj.fit(problem, progress=interrupt)
    calls.clear()
    with pj.checkpoint(tmp_path, resume=True):
        assert pj.fit(problem).weights.equals(whole.weights)
    assert len(calls) < needed / 2


def test_a_response_is_recovered_and_predicts_new_seasons(fit):
    rms, usual, _, band, _, capture, ratio, coverage = study.scores(fit, 0).values()
    assert fit.method == "adam"
    assert fit.converged
    assert list(fit.values) == ["capture", "error.biomass.sd"]
    assert max(rms, usual) < 0.05
    assert band > 0.9
    assert capture
    assert ratio < 1.15
    assert 0.9 < coverage < 0.98


def test_the_saved_weights_are_those_of_the_fit(fit, seasons, tmp_path):
    assert "Learned terms" in fit.save(tmp_path).read_text("utf-8")
    saved, problem = pj.load_result(tmp_path), study.problem(seasons)
    values = saved.values | {"response": saved.with_weights(problem.model).response}
    assert problem.log_likelihood(values) == pytest.approx(fit.log_likelihood)


@pytest.mark.parametrize(
    ("width", "activation", "cause"),
    [(8, jnp.tanh, r"weight is \(16, 1\) there, and \(8, 1\)"), (16, jax.nn.relu, "an activation")],
)
def test_weights_that_do_not_fit_are_refused(fit, seasons, width, activation, cause):
    other = eqx.nn.MLP(
        "scalar", "scalar", width, 1, activation, jax.nn.softplus, key=jax.random.key(0)
    )
    problem = study.problem(seasons, study.Hybrid(response=other))
    for command in (pj.simulate, pj.filter, pj.forecast, pj.fit):
        with pytest.raises(pj.InputError, match=f"do not fit this model.*{cause}"):
            command(problem, start_from=fit)


def forecast_of(fit, model=None, **entries):
    new = study.simulated(1, 1)
    problem = study.problem(new, model, **entries)
    return pj.forecast(problem, start_from=fit, as_of=5, until=80, weathers=new.weather)


def test_a_forecast_has_the_uncertainty_of_the_term(fit):
    [row] = forecast_of(fit, capture=fit.values["capture"]).forecast.itertuples()
    assert row.sd > 0.005 * row.mean
    assert abs(row.mean - study.simulated(1, 1).true[-1]) < 3 * row.sd


class Scaled(study.Hybrid):
    rue: float = pj.parameter(1.0, bounds=(0, None))

    def step(self, state, weather, draw):
        gain = super().step(state, weather, draw)["biomass"] - state["biomass"]
        return {"biomass": state["biomass"] + self.rue * gain}


def test_a_factor_on_the_term_does_not_widen_a_forecast(fit, seasons):
    scaled = pj.fit(study.problem(seasons, Scaled(), rue={}))
    assert scaled.summary["parameters"]["rue"]["status"] == "not identified"
    assert "cannot tell rue from response" in scaled.warnings[0]
    ours, plain = forecast_of(scaled, Scaled(), rue={}), forecast_of(fit)
    assert ours.warnings == plain.warnings
    assert ours.forecast["sd"][0] == pytest.approx(plain.forecast["sd"][0], rel=0.15)
    assert abs(ours.forecast["mean"][0] - plain.forecast["mean"][0]) < plain.forecast["sd"][0] / 2


def test_levels_in_single_precision_have_their_exact_posterior():
    _, design, y = waves()
    y = y - ORIGIN + 2 * (np.arange(48) >= 24)
    design = np.column_stack([np.arange(48) < 24, np.arange(48) >= 24, design[:, 1:]])
    covariance = np.linalg.inv(design.T @ design / SD**2 + np.diag([0, 0, 2, 2, 2]))
    found = pj.fit(
        pj.Problem(
            Waves(level=1.0),
            pd.DataFrame({"unit": np.arange(48) // 4, "time": np.arange(48.0) % 4, "y": y}),
            units=pd.DataFrame({"unit": range(12), "site": ["east"] * 6 + ["west"] * 6}),
            parameters={"level": {"per": "site"}, "sizes": {}},
            errors={"y": {"law": "normal", "sd": SD}, "model_error": False},
            precision="float32",
        ),
        penalty=2,
    )
    estimates = [*found.estimates["estimate"], *found.responses["estimate"]]
    assert estimates == pytest.approx(covariance @ design.T @ y / SD**2, abs=0.02)
    assert [*found.estimates["sd"]] == pytest.approx(np.sqrt(np.diag(covariance))[:2], rel=0.06)


class Catches(pj.Model):
    """Each day's count is independent, so its likelihood is a short sum."""

    effects: jax.Array = pj.learned(np.zeros(2))

    def initial(self, draw):
        return {"day": 0.0, "caught": 0.0}

    def step(self, state, weather, draw):
        mean = jnp.exp(self.effects @ jnp.array([1, jnp.cos(state["day"])]))
        return {"day": state["day"] + 1, "caught": draw.poisson("caught", mean)}

    def outputs(self, state):
        return {"caught": state["caught"]}


def test_with_discrete_draws_the_term_has_its_exact_posterior():
    random, day, counts = np.random.default_rng(0), np.arange(160) % 8, np.arange(60)[:, None]
    y = random.poisson(np.exp(1 + 0.7 * np.cos(day))) + random.standard_normal(160)

    def loss(effects):
        chances = stats.poisson.pmf(counts, np.exp(effects[0] + effects[1] * np.cos(day)))
        return effects @ effects / 2 - np.log((chances * stats.norm.pdf(y, counts)).sum(0)).sum()

    exact = optimize.minimize(loss, np.ones(2), method="Nelder-Mead").x
    steps = 1e-3 * np.eye(2)
    slopes = [optimize.approx_fprime(exact + step, loss, 1e-6) for step in (*steps, *-steps)]
    sd = np.sqrt(np.diag(np.linalg.inv(np.subtract(slopes[:2], slopes[2:]) / 2e-3)))
    data = pd.DataFrame({"unit": np.arange(160) // 8, "time": day + 1, "caught": y})
    errors = {"caught": {"law": "normal", "sd": 1}, "model_error": False}
    found = pj.fit(
        pj.Problem(Catches(), data, parameters={"effects": {}}, errors=errors), penalty=1
    )
    effects = found.responses
    assert found.converged
    assert (abs(effects["estimate"] - exact) < sd / 2).all()
    assert [*(effects["upper"] - effects["lower"]) / 3.92] == pytest.approx(sd, rel=0.15)


class Slow(study.Hybrid):
    """Its network must give about 0.003, and has nothing to keep that positive."""

    response: eqx.Module = pj.learned(eqx.nn.MLP(1, "scalar", 16, 1, key=jax.random.key(0)))

    def step(self, state, weather, draw):
        light = weather["radiation"] * (1 - jnp.exp(-self.capture * state["biomass"]))
        kelvin = weather["tmean"][None] + 273.15
        return {"biomass": state["biomass"] + 300 * self.response(kelvin) * light}


def error_of(response, factor=1, shift=0):
    true = study.true_response(response["x"] - shift)
    return np.sqrt(np.mean((factor * response["estimate"] - true) ** 2)) / np.ptp(true)


def test_the_units_of_inputs_and_outputs_do_not_matter(seasons):
    found = pj.fit(study.problem(seasons, Slow(), {"model_error": False}))
    assert found.converged
    assert error_of(found.responses, 300, 273.15) < 0.05


def test_process_noise_is_estimated_beside_the_term():
    seasons = study.simulated(30, 2, growth_sd=0.4)
    found = pj.fit(study.problem(seasons, None, {"model_error": False}, growth_sd={"start": 0.2}))
    noise, response = found.summary["parameters"]["growth_sd"], found.responses
    assert abs(noise["estimate"] - 0.4) < 3 * noise["sd"]
    true = study.true_response(response["x"])
    assert (abs(response["estimate"] - true) < response["upper"] - response["lower"]).all()


def test_model_error_is_found_beside_the_term():
    found = pj.fit(study.problem(study.simulated(60, 2, unit_sd=0.08)))
    assert found.summary["model_error"]["status"] == "included"
    assert error_of(found.responses) < 0.05


def test_each_fold_trains_weights_of_its_own():
    problem, _, y = waves()
    held_out = pj.evaluate(problem, folds=2).held_out
    assert held_out.groupby("time")["predicted"].nunique().tolist() == [2] * 4
    assert np.sqrt(np.mean((held_out["predicted"] - y) ** 2)) < 1.3 * SD


def test_a_fold_may_lack_the_unit_with_the_most_dates():
    time = np.concatenate([np.tile(np.arange(4.0), 3), np.arange(9.0)])
    y = ORIGIN + np.cos(time) + SD * np.random.default_rng(0).standard_normal(21)
    data = pd.DataFrame({"unit": np.minimum(np.arange(21) // 4, 3), "time": time, "y": y})
    errors = {"y": {"law": "normal", "sd": SD}, "model_error": False}
    problem = pj.Problem(Waves(), data, parameters={"level": {}, "sizes": {}}, errors=errors)
    held_out = pj.evaluate(problem).held_out
    assert np.sqrt(np.mean((held_out["predicted"] - held_out["observed"]) ** 2)) < 2 * SD


def test_functions_stand_in_for_the_tables_of_wofost():
    from plantjax.cli.examples import examples

    class Line(eqx.Module):
        level: jax.Array

        def __call__(self, stage):
            return self.level

    class Learned(pj.models.Wofost):
        AMAXTB: eqx.Module = pj.learned(Line(np.array(30.0)))
        RDRSTB: eqx.Module = pj.learned(Line(np.array(0.01)))

    spec = pj.load(examples()["wofost"] / "config.toml")._spec
    flat = {name: {"x": [0, 2], "y": [y, y]} for name, y in (("AMAXTB", 30), ("RDRSTB", 0.01))}

    def final_mass(model, parameters):
        config = spec.config.model_validate({"model": "wofost", "parameters": parameters})
        config = config.model_copy(update={"data": spec.config.data, "errors": spec.config.errors})
        problem = pj.Problem._of(read_specification(config, spec.sources, model))
        return pj.simulate(problem, runs=1).predictions.query("output == 'WST'")["mean"].max()

    fields = [
        field.name for field in dataclasses.fields(spec.model) if field.metadata.get("static")
    ]
    chosen = {name: getattr(spec.model, name) for name in fields}
    assert final_mass(Learned(**chosen), {}) == pytest.approx(final_mass(spec.model, flat))


def test_inputs_beyond_the_fitted_range_get_a_warning(fit):
    new = study.simulated(13, 1)
    hot = new._replace(weather=new.weather.assign(tmean=new.weather["tmean"] + 6))
    for command in (pj.simulate, pj.evaluate):
        usual, warm = (command(study.problem(own), start_from=fit) for own in (new, hot))
        assert not beyond(usual)
        [warning] = beyond(warm)
        assert f"fitted on inputs from {fit.responses['x'].min():.3g}" in warning
    # Only the weather that is still to come is hot.
    keys = {"start_from": fit, "as_of": 40, "until": 80, "units": ["season 1-6"], "draws": 100}
    assert not beyond(pj.forecast(study.problem(new), weathers=new.weather, **keys))
    assert beyond(pj.forecast(study.problem(new), weathers=[new.weather, hot.weather], **keys))


def beyond(result):
    return [text for text in result.warnings if "beyond that range" in text]
