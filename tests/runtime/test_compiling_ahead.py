from functools import partial

import numpy as np
import pytest

from plantjax.runtime import compiling, jobs
from plantjax.runtime.jobs import batched, compile_ahead


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(jobs, "CORES", 2)
    monkeypatch.setattr(jobs, "on_cpu", lambda: True)


def shifted(shift, job, power):
    return job**power + shift


def test_a_program_is_compiled_once_and_not_run_ahead(compilations):
    answers = []

    def call():
        answers.append(batched(shifted, 1.0, np.arange(3.0), 4, power=2))

    compile_ahead(call, call)
    assert not answers
    call()
    compile_ahead(call)
    np.testing.assert_array_equal(answers, [[1, 2, 5]])
    assert compilations == ["jit(shifted)"]


def test_a_fault_of_the_compiler_reaches_the_call_that_needs_the_program(monkeypatch):
    monkeypatch.setattr(compiling, "cpu_compiler_options", lambda: {"no_such_option": 1})
    call = partial(batched, shifted, 1.0, np.arange(3.0), 4, power=3)
    compile_ahead(call)
    with pytest.raises(Exception, match="no_such_option"):
        call()
