"""One arm's failure does not lose the other arms of its cell."""

import pytest

from hwbed.core.study import Result
from hwbed.methods.shared.experiment.arms import EVERY_ARM_FINISHED, run_arms


def test_the_other_arms_finish_and_the_failure_is_reported():
    runs = run_arms([1, 0, 4], lambda arm: 1 / arm)
    assert runs.finished == {1: 1, 4: 0.25}
    result = runs.reported(Result({}, checks={"other": True}, warnings=["first"]))
    assert result.checks == {"other": True, EVERY_ARM_FINISHED: False}
    assert result.warnings == [
        "first",
        "The arm 0 failed, and is left out. ZeroDivisionError: division by zero",
    ]
    assert not run_arms([1], float).reported(result).checks[EVERY_ARM_FINISHED]
    assert run_arms([1], float).reported(Result({})).checks == {EVERY_ARM_FINISHED: True}


def test_a_cell_with_no_arm_left_fails():
    with pytest.raises(ZeroDivisionError):
        run_arms([0, 0.0], lambda arm: 1 / arm)
