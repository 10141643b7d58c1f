"""Words for the one short sentence that opens a report. It is made from verdicts, so it claims no more."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hwbed.core.claims import TOO_SMALL, Claim

LONGEST = 140
"""The most characters in a headline."""


def fitting(*sentences: str) -> str:
    """Return the first sentence that is short enough. The last should name nothing that a user chose."""
    return next((each for each in sentences if len(each) <= LONGEST), sentences[-1])


def listed(names: Iterable[object]) -> str:
    *others, last = map(str, names)
    return f"{', '.join(others)} and {last}" if others else last


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def qualified(sentence: str, remark: str) -> str:
    """Put the remark before the sentence's full stop."""
    return f"{sentence.removesuffix('.')}{remark}."


def over_sweep(headlines: Mapping[str, str], points: int = 0) -> str:
    """Return one headline for a sweep, from those of its first points, by their descriptions.

    `points` is how many the sweep has, if some have no headline here.
    """
    (name, first), points = next(iter(headlines.items())), points or len(headlines)
    if points == 1 or not first:
        return first
    if list(headlines.values()) == [first] * points:
        remarks = [f" (at each of {points:,} settings)"]
    else:
        remarks = [f" (for {name}, the first of {points:,} settings)", f" (first of {points:,} settings)"]
    plain = f"This run tried {points:,} settings, and one sentence cannot give their results."
    return fitting(*(qualified(first, remark) for remark in remarks), plain)


@dataclass(frozen=True)
class Finding:
    """What some claims say together, in plain words: "ACE", "beat", "its rivals"."""

    subject: str
    verb: str
    """One that takes a plain s."""
    rest: str
    pattern: str = ""
    """A regular expression that finds the statements of those claims."""

    def headline(self, claims: Iterable[Claim]) -> str:
        """Return a sentence on how those claims were judged, or nothing if none was made.

        If the run has a headline claim, no other claim has a say. A control never has one.
        """
        made = [each for each in claims if each.kind == "claim" and each.role != "control"]
        deciding = [each for each in made if each.role == "headline"] or made
        own = [each for each in deciding if re.search(self.pattern, each.statement)]
        verdicts = Counter(each.verdict for each in own)
        tests, holds, fails = verdicts.total(), verdicts["holds"], verdicts["fails"]
        subject, action = self.subject[:1].upper() + self.subject[1:], f"{self.verb} {self.rest}"
        if re.match(r"[a-z]+[A-Z]", self.subject):  # Such a name keeps its small letter.
            subject = self.subject
        if not tests:
            return ""
        if holds == tests:
            return f"{subject} {self.verb}s {self.rest}{f' in all {tests:,} tests' if tests > 2 else ''}."
        if fails == tests and any(TOO_SMALL in each.measured for each in own):
            return f"{subject} {self.verb}s {self.rest}, but by too little to matter."
        if fails == tests:
            return f"{subject} does not {action}."
        if not holds and not fails:
            return f"This run cannot tell whether {self.subject} {self.verb}s {self.rest}."
        if not holds:
            return f"{subject} is not shown to {action} in any of {tests:,} tests."
        return f"{subject} is shown to {action} in {holds:,} of {tests:,} tests."


def first_finding(claims: Sequence[Claim], findings: Iterable[Finding]) -> str:
    """Return the headline of the first finding that was put to the test, or nothing."""
    return next(filter(None, (finding.headline(claims) for finding in findings)), "")


def tally(claims: Iterable[Claim], of: str = "the method") -> str:
    """Count the verdicts, where no one finding speaks for the run."""
    verdicts = Counter[str](each.verdict for each in claims if each.kind == "claim")
    if not verdicts:
        return f"This run gives no verdict on {of}."
    words = {"holds": "passed", "fails": "failed", "inconclusive": "settled nothing"}
    counts = listed(f"{verdicts[key]:,} {word}" for key, word in words.items() if verdicts[key])
    return f"This run made {counted(verdicts.total(), 'test')} of {of}: {counts}."
