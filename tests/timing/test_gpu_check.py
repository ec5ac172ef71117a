"""How `make gpu-check` keeps going. Its measurements need a card."""

import os

import pytest

from eraselab.timing import gpu_check
from eraselab.timing.check_rows import Row, attempt


def failing(folder=None):
    yield Row("esd", "peak GB", 10.2)
    raise RuntimeError("CUDA error: an illegal memory access")


def test_an_error_is_a_failed_row_after_those_that_came_before():
    first, second = attempt("esd", failing())
    assert first.passed and not second.passed and "illegal memory access" in second.value


@pytest.mark.slow
def test_a_part_that_crashes_or_does_not_fit_ends_no_other():
    parts = [
        gpu_check.Part("crashes", "sd14", os._exit, 1, 1, alone=True),
        gpu_check.Part("too large", "flux", os._exit, 48, 1),
        gpu_check.Part("raises", "sd14", os.fspath, 1, 1, alone=True),
    ]
    # Each is called with the folder, which here is an exit code, and no path.
    rows = [row for _, row in gpu_check.findings(parts, 9, card=16, main_memory=16)]
    assert [(row.of, row.measure, row.passed) for row in rows[:3]] == [
        ("too large", "not checked", True), ("crashes", "error", False), ("raises", "error", False),
    ]  # fmt: skip
    assert rows[1].value.endswith("9")
