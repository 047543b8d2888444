"""WOFOST's continuous mode on PCSE's reference runs: its harvest, and its gradient of yield.

The gradient is compared with the slope of a line through ±2% of each parameter, or of a factor on
a whole table. PLANTJAX_REFERENCE_DATA must name the folder of reference data.
"""

from pathlib import Path

import jax
import numpy as np

from benchmarks.harness import Row, reference_data
from benchmarks.wofost_cases import ReferenceRun

STUDY = True
SCALARS, TABLES = ("TSUM1", "TSUM2", "SPAN"), ("AMAXTB", "SLATB", "KDIFTB", "FLTB", "FOTB")
LINE = np.linspace(0.98, 1.02, 9)
_NO_YIELD = 10  # kg/ha


def run() -> list[Row]:
    folder = reference_data() / "wofost"
    return [compared(path) for path in sorted(folder.glob("runs*/*.yaml"))]


def compared(path: Path) -> Row:
    reference = ReferenceRun.read(path)
    theirs = reference.results.iloc[-2]
    dataset = reference.problem(exact=False, factors=TABLES).inference.dataset
    names = [*SCALARS, *(f"{table}.factor" for table in TABLES)]

    def harvest(factors: jax.Array) -> jax.Array:
        values = dataset.ssm(0).values
        changes = {name: values[name] * own for name, own in zip(names, factors, strict=True)}
        outputs = dataset.ssm(0, changes).trajectory()
        return jax.numpy.stack([outputs[name][-1] for name in ("TAGP", "TWSO")])

    directions = np.repeat(np.eye(len(names)), len(LINE), axis=0)
    points = 1 + directions * np.tile(LINE - 1, len(names))[:, None]
    with_slopes = jax.jit(jax.vmap(lambda at, way: jax.jvp(harvest, (at,), (way,))))
    values, slopes = np.reshape(with_slopes(points, directions), (2, len(names), len(LINE), 2))
    middle = len(LINE) // 2
    biomass, grain = values[0, middle]
    note = "no yield"
    if theirs["TWSO"] > _NO_YIELD:
        trends = np.polyfit(LINE, values[..., 1].T, 1)[0] / grain
        gradients = slopes[:, middle, 1] / grain
        far = [
            f"{name} {gradient:.3f} against {trend:.3f}"
            for name, gradient, trend in zip(names, gradients, trends, strict=True)
            if abs(gradient - trend) > 0.2 * abs(trend) + 1e-9
        ]
        note = f"yield {grain / theirs['TWSO'] - 1:+.1%}; elasticities 20% off: {far or 'none'}"
    return Row(path.stem, 100 * (biomass / theirs["TAGP"] - 1), unit="% more biomass", note=note)
