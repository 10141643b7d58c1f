"""Work in a fork of the process gives what it would give in the process, and never outlives it."""

import os
import time

import pytest

import hwbed
from hwbed.execution.forked import Forked, can_fork

pytestmark = [
    pytest.mark.skipif(not can_fork(), reason="this system does not fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


def test_a_second_core_changes_no_file(tmp_path):
    files = []
    for jobs in (1, 2):
        results = hwbed.run(
            "serving", overrides={"workload.requests": 20}, out=tmp_path / str(jobs), jobs=jobs
        )
        paths = [*results.folder.rglob("*.csv"), *results.folder.glob("figures/*")]
        files.append({path.name: path.read_bytes() for path in paths})
    assert files[0] == files[1] and {"memory.png", "step_parts.svg"} < set(files[0])


@pytest.mark.parametrize(
    ("function", "message"), [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: os._exit(3), "died")]
)
def test_an_error_or_a_death_is_a_failure(function, message):
    with Forked(function) as copy:
        assert message in copy.result().message


def test_leaving_early_ends_the_copy():
    with Forked(lambda _: time.sleep(600)) as copy:
        os.kill(copy._pid, 0)
    with pytest.raises(ProcessLookupError):
        os.kill(copy._pid, 0)


def test_with_no_room_for_a_copy_the_call_is_made_here(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    with Forked(lambda _: os.getpid()) as copy:
        assert copy.result() == os.getpid()
