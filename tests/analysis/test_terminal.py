import io

import numpy as np
from rich.console import Console

from swe2_trl.analysis.terminal import frontier_table
from swe2_trl.objective.frontier import Outcomes, fit_frontier


def rendered(outcomes, title="Base model"):
    console = Console(file=io.StringIO(), width=80)
    console.print(frontier_table(fit_frontier(outcomes, resamples=50), title))
    return console.file.getvalue()


def test_small_costs_and_their_intervals_fit_80_columns_unbroken():
    random, row = np.random.default_rng(0), np.arange(768)
    efforts = np.array(["medium", "high", "max"])[row % 3]
    outcomes = Outcomes(row // 12, efforts, random.random(768) < 0.4, 1e-5 * random.lognormal(0, 0.2, 768))
    text = rendered(outcomes)
    point = fit_frontier(outcomes, resamples=50).points["high"]
    assert "{:.3g} to {:.3g}".format(*point.cost_interval) in text
    assert "{:.1%} to {:.1%}".format(*point.solve_rate_interval) in text
    assert "{:,.0f} to {:,.0f}".format(*point.slope_interval) in text
    assert "Lambda is a heuristic" in text
    assert "dominated" in text


def test_names_stay_text():
    text = rendered(Outcomes("aa", ["[/red]:smile:", "\x1b[2J\u202e"], [0.5, 0.4], [1, 2]), "[bold]\x1b]0;x\x07")
    assert all(part in text for part in ("[/red]:smile:", r"\x1b[2J\u202e", "[bold]"))
    assert text.replace("\n", "").isprintable()


def test_a_frontier_without_slopes_says_why():
    assert "Nothing was solved" in rendered(Outcomes("ab", ["high"] * 2, [0, 0], [1, 2]))
    assert "None of the 1 rollouts" in rendered(Outcomes("a", ["high"], [None], [1]))
