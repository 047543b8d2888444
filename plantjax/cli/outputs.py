"""What each command may write, so that a clash with a user's file is seen before any computing.

Saving checks again, so a name that is missing here costs time and never a file.
"""

_LEARNT = ("estimates", "covariance", "informed", "predictions", "residuals", "events")
_TREES = ("states", "zones", "vertices", "drawing", "laws", "states.mtg")
_SEARCH = ("starts", "profiles", "health", "replicates", "passes", "em_trace", "protocol")
_POPULATION = ("individuals", "population", "predictive_check", "contrasts", "tests", "iterations")
_EFFECTS = ("variance_components", "effects", "effect_contrasts")
_JOINT_EFFECTS = ("effect_origin", "effect_slopes", "effect_precision")
_LEARNED_TERMS = ("responses", "training", "weights", "joint_covariance")
_HARVESTS = ("harvest_scores", "hindcasts", "hindcast_scores")
_SCENARIOS = ("scenarios", "scenarios_by_time", "scenario_events", "scenario_management")
_DIFFERENCES = ("differences", "differences_by_time", "total_differences")

WRITTEN: dict[str, tuple[str, ...]] = {
    "fit": (
        *_LEARNT,
        *_SEARCH,
        *_POPULATION,
        *_EFFECTS,
        *_JOINT_EFFECTS,
        *_TREES,
        *_LEARNED_TERMS,
        "knots",
        "loo",
        "peaks",
        "status",
        "draws.nc",
    ),
    "filter": (*_LEARNT, *_TREES, "knots", "health", "bandwidths", "status", "unit_parameters"),
    "forecast": (*_LEARNT, "forecast", "fan", "weathers", "status", "unit_parameters"),
    "simulate": ("predictions", "trajectories", "observations", "population", "harvest", "events"),
    "compare": ("comparison", "details"),
    "sensitivity": ("sensitivity", "ranking", "management"),
    "evaluate": ("scores", "unit_scores", "held_out", "predictions", "folds", "events", *_HARVESTS),
}
for _command in ("simulate", "forecast"):
    WRITTEN[_command] += (*_SCENARIOS, *_DIFFERENCES)
for _command in ("fit", "filter", "simulate", "forecast"):
    WRITTEN[_command] += ("management", "maps.nc", "totals", "statuses")
WRITTEN["demo"] = (*_LEARNT, *_SEARCH, "peaks")
