import pytest

from hwbed.core.claims import Claim
from hwbed.core.display.headings import column_heading, title
from hwbed.core.display.headlines import Finding, over_sweep, tally

VERDICTS = {"h": "holds", "f": "fails", "i": "inconclusive"}


def claims(letters, statement="new beats old"):
    return [Claim("claim", statement, "", "", VERDICTS[letter]) for letter in letters]


@pytest.mark.parametrize(
    ("letters", "headline"),
    [
        ("", ""),
        ("h", "The new one beats the old."),
        ("hhh", "The new one beats the old in all 3 tests."),
        ("ff", "The new one does not beat the old."),
        ("ii", "This run cannot tell whether the new one beats the old."),
        ("fi", "The new one is not shown to beat the old in any of 2 tests."),
        ("hif", "The new one is shown to beat the old in 1 of 3 tests."),
    ],
)
def test_a_headline_says_no_more_than_its_claims(letters, headline):
    others = [*claims("h", "a control"), Claim("check", "it beats nothing", "", "", "holds")]
    assert Finding("the new one", "beat", "the old", "beats").headline(claims(letters) + others) == headline


def test_a_tally_counts_every_verdict():
    assert (
        tally(claims("hhfi"))
        == "This run made 4 tests of the method: 2 passed, 1 failed and 1 settled nothing."
    )


def test_one_point_never_speaks_for_a_sweep():
    assert over_sweep({"": "A wins."}) == "A wins."
    assert over_sweep({"x = 1": "A wins.", "x = 2": "A wins."}) == "A wins (at each of 2 settings)."
    first = "A wins (for x = 1, the first of 2 settings)."
    assert (
        over_sweep({"x = 1": "A wins.", "x = 2": "B wins."}) == over_sweep({"x = 1": "A wins."}, 2) == first
    )
    assert over_sweep({"x" * 200: "A wins.", "y": "B wins."}) == "A wins (first of 2 settings)."


def test_headings_have_their_capitals_and_units():
    names = ["gpu_memory_gib", "step_time_percent", "tokens_per_second"]
    assert list(map(title, names)) == ["GPU memory (GiB)", "Step time (%)", "Tokens per second"]
    names = ["p99_ttft_ms", "memory_bandwidth_gb_s", "inside_90_percent", "mb", "my_option: x"]
    expected = ["p99 TTFT (ms)", "memory bandwidth (GB/s)", "inside 90%", "mb", "my_option: x"]
    assert list(map(column_heading, names)) == expected
