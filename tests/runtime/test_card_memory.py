"""On a GPU, the width of a call and the limit on its size come from the card's memory."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pretended_card import pretend

import plantjax as pj
from plantjax.runtime import compiling, memory, widths


def with_card(patch, gigabytes, count=1):
    """JAX takes three quarters of a card."""
    card = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 0.75e9 * gigabytes})
    patch.delenv("PLANTJAX_MEMORY_GB", raising=False)
    patch.setattr(widths, "on_cpu", lambda: False)
    for module in (widths, memory):
        patch.setattr(module, "devices", lambda: (card,) * count)


@pytest.mark.parametrize(("gigabytes", "plots"), [(8, 104), (80, 896)])
def test_a_larger_card_runs_more_plots_at_once(monkeypatch, gigabytes, plots):
    with_card(monkeypatch, gigabytes)
    assert widths.batch_width(10**5, 10_000) == plots


@given(st.integers(1, 10**6), st.integers(1, 10**7), st.sampled_from([1, 2, 8]))
def test_wide_calls_hold_little_padding(jobs, particles, cards):
    with pytest.MonkeyPatch.context() as patch:
        with_card(patch, 80, cards)
        width, fitting = widths.batch_width(jobs, particles), memory.lanes_that_fit()
    own = -(-jobs // cards)
    assert width == 1 or width * particles <= 1.125 * fitting
    if own * particles > 2**17:
        assert -(-own // width) * width <= 1.5 * own


def test_nearly_all_that_jax_has_taken_can_be_used(monkeypatch):
    with_card(monkeypatch, 80)
    memory.check_fits(56e9, on_device=True)
    with pytest.raises(pj.InputError, match="57 GB can be used"):
        memory.check_fits(59e9, on_device=True)
    monkeypatch.setenv("PLANTJAX_MEMORY_GB", "500")  # of the host, which no card gains from
    assert not memory.copies_that_fit(59e9, on_device=True)


def _gram(rows):
    return rows @ rows.T


def test_matrix_products_keep_their_digits(monkeypatch):
    pretend(monkeypatch)
    compiling.program(_gram)(np.ones((2, 3), np.float32))
    (executable,) = compiling._executables.values()
    assert "HIGHEST" in executable.traced.lower(lowering_platforms=("cuda",)).as_text()
    assert jax.default_matmul_precision.value is None
