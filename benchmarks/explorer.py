"""The time from a slider's change to the redrawn page, over that of `hwbed run serving` at an earlier commit.

    python3 run.py bench-explorer [--against COMMIT] [--rounds 7]

The page is on its opening example, which has the same server and 10,000 requests as that scenario. Each move
is to a value that has not been asked before. Its time ends in the first frame after every figure and plot
is up to date, in headless Chromium. The target is for the slowest slider, and needs two idle cores.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from startup import RELEASED, ROOT, commit_as_package, timed

sys.path.append(str(ROOT / "tests/support"))
from explorer_page import Tab, chromium, explorer

MOST_RATIO = 0.1
SLIDERS = {
    "arrival rate": "workload.rate",
    "prompt length": "workload.input_tokens.lognormal.mean",
    "memory bandwidth": "gpu.memory_bandwidth_gb_s",
}
"""The first moves a point along the curves of latency against load. The others simulate them again."""

_MOVE = """async (slider, steps) => {
  const shown = () => document.querySelector("[data-figure=mean_e2el_ms]").dataset.value;
  const [before, started] = [shown(), performance.now()];
  slider.stepUp(steps);
  slider.dispatchEvent(new Event("input"));
  do await new Promise(requestAnimationFrame);
  while (document.querySelector("#overview [aria-busy=true]"));
  await new Promise((painted) => setTimeout(painted));
  if (shown() === before || document.querySelector(".stale:not([hidden])")) throw Error("no new figures");
  return (performance.now() - started) / 1000;
}"""


def redraw_s(tab: Tab, key: str, steps: int) -> float:
    """Move a slider from where it opens, and put it back."""
    slider = tab.field(key).locator("input[type=range]")
    seconds: float = slider.evaluate(_MOVE, steps)
    slider.evaluate(_MOVE, -steps)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=RELEASED, help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 13), metavar="1 to 12")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, explorer() as address, chromium() as browser:
        then = commit_as_package(asked.against, Path(folder))
        timed(then)  # It compiles, and meanwhile the page's workers start.
        tab = Tab(browser.new_page(viewport={"width": 1440, "height": 900})).open(address)
        runs_s, redraws_s = [], {name: list[float]() for name in SLIDERS}
        for turn in range(asked.rounds):
            runs_s.append(timed(then)[0])
            for name, key in SLIDERS.items():
                redraws_s[name].append(redraw_s(tab, key, (turn // 2 + 1) * (-1) ** turn))
    print(f"hwbed run serving at {asked.against}: {statistics.median(runs_s):.2f} s.")
    ratios = []
    for name, seconds in redraws_s.items():
        ratios.append(statistics.median(own / run_s for own, run_s in zip(seconds, runs_s, strict=True)))
        print(
            f"The slider of {name}: {1e3 * statistics.median(seconds):.0f} ms, a ratio of {ratios[-1]:.3f}."
        )
    print(f"Median ratio of the slowest slider: {max(ratios):.3f}. The target is {MOST_RATIO}.")
    raise SystemExit(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    main()
