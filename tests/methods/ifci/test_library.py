"""The `ifci` library: its graphs, tests, stages and results, against references that we did not write."""

import random
import sys
from collections import Counter
from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from causallearn.search.ConstraintBased import FCI
from causallearn.utils.cit import CIT
from scipy import stats
from statsmodels.regression.linear_model import OLS

from hwbed.core.errors import InputError
from hwbed.methods.ifci import Admg, discover, discover_from_graph, rules
from hwbed.methods.ifci.design import Design
from hwbed.methods.ifci.enumeration import list_members
from hwbed.methods.ifci.graphs import augmented, bits
from hwbed.methods.ifci.independence import data_test
from hwbed.methods.ifci.pag import CIRCLE, HEAD, TAIL, Pag
from hwbed.methods.ifci.skeleton import Skeleton, find_skeleton
from hwbed.methods.ifci.study import scoring
from hwbed.methods.ifci.study.simulation import random_admg, random_targets, simulate

AB = [[], ["A", "B"]]
LABELLED = {"environment": "environment", "targets": dict(enumerate(AB))}


def admg(directed, bidirected="", nodes="ABCD"):
    return Admg(map(tuple, directed.split()), map(tuple, bidirected.split()), nodes=list(nodes))


HARD = admg("BA AC", "BC AD")


def edges(found, stage="enumeration"):
    return {" ".join(row) for row in found.edges(stage=stage).to_numpy()}


def dag_of(graph):
    """Number the nodes, and make each bidirected edge a hidden parent."""
    place = graph.nodes.index
    dag = nx.DiGraph([(place(a), place(b)) for a, b in graph.directed])
    dag.add_edges_from((edge, place(end)) for edge in graph.bidirected for end in edge)
    dag.add_nodes_from(range(len(graph.nodes)))
    return dag


@pytest.fixture(scope="module")
def table():
    return simulate(np.random.default_rng(0), HARD, AB, 5000)


def test_the_smallest_graph_that_ifci_leaves_incomplete():
    found = discover_from_graph(admg("AC", "AC", "ABC"), targets=AB)
    assert (edges(found, "ifci"), edges(found, "local")) == ({"A o-o C"}, {"A --> C"})
    assert found.compelled().to_numpy().tolist() == [
        ["local", "A --> C", "tail", "A"],
        ["local", "A --> C", "arrowhead", "C"],
    ]
    assert (found.status, found.members, found.shifts) == ("complete", 1, {("A", "B"): ("C",)})


def test_the_third_local_rule_orients_a_transits_other_edges():
    assert "A --> B" in edges(discover_from_graph(admg("AC AB", "AC", "ABC"), targets=AB), "local")


def test_only_the_enumeration_solves_the_hard_graph_and_a_cap_loses_nothing():
    found = discover_from_graph(HARD, targets=AB)
    assert "B o-> A" in edges(found, "local")
    assert str(found).splitlines()[0] == "B --> A   (tail at B by the enumeration)"
    capped = discover_from_graph(HARD, targets=AB, max_candidates=3)
    assert (capped.status, edges(capped)) == ("capped", edges(found, "local"))
    assert "cap of 3 candidates" in str(capped)


def test_m_separation_agrees_with_networkx():
    rng = np.random.default_rng(0)
    for _ in range(30):
        graph = random_admg(rng, 6, 0.3, 0.2)
        mixed, dag, given = augmented(graph), dag_of(graph), int(rng.integers(64))
        for a, b in combinations(bits(63 & ~given), 2):
            assert mixed.connected(a, given) >> b & 1 != nx.is_d_separator(dag, a, b, set(bits(given)))


def test_a_pair_that_only_possible_d_sep_separates():
    """The example of Spirtes, Glymour and Scheines: A and E need C, which is adjacent to neither."""
    graph = admg("BE DA CB CD", "AB DE", "ABCDE")
    dag = dag_of(graph)
    assert [s for s in range(0, 16, 2) if nx.is_d_separator(dag, 0, 4, set(bits(s)))] == [0b1110]
    marks = discover_from_graph(graph).marks["ifci"]
    assert not marks[0, 4] and not marks[0, 2] and not marks[2, 4]


def test_larger_graphs_get_their_mag_and_only_true_marks():
    rng, added = np.random.default_rng(1), 0
    for _ in range(12):
        graph = random_admg(rng, 6, 0.35, 0.25)
        found = discover_from_graph(graph, targets=random_targets(rng, graph, 2, 3), max_candidates=1000)
        assert len(found.warnings) == (found.status == "capped")
        added, dag = added + len(found.compelled()), dag_of(graph)
        for a, b in combinations(range(6), 2):
            given = (nx.ancestors(dag, a) | nx.ancestors(dag, b)) & set(range(6)) - {a, b}
            for here, there in ((a, b), (b, a)):
                allowed = {CIRCLE, TAIL if nx.has_path(dag, here, there) else HEAD}
                mark = found.marks["enumeration"][there, here]
                assert mark in ({0} if nx.is_d_separator(dag, a, b, given) else allowed)
    assert added


def by_enumeration_alone(graph, targets=((),)):
    """Fill the bare skeleton in every way, with no orientation rule."""
    design = Design.of(graph.nodes, targets)
    mixed = augmented(graph, list(design.pairs))

    def test(a, b, given):
        return 1 - (mixed.connected(b, design.with_roots(given, b)) >> a & 1)

    skeleton = find_skeleton(design, test, alpha=0.5, max_conditioning=None, max_tests=10_000)
    return list_members(Pag(skeleton), 100_000).marks


def test_the_rules_only_save_the_enumeration_time():
    rng = np.random.default_rng(2)
    for _ in range(10):
        graph = random_admg(rng, 5, 0.4, 0.25)
        targets = random_targets(rng, graph, 3, 2)
        found = discover_from_graph(graph, targets=targets)
        assert (found.marks["enumeration"] == by_enumeration_alone(graph, targets)).all()


@pytest.fixture
def causal_learn(monkeypatch):
    """Its FCI, without the rules for selection bias, which it applies even to graphs that have none."""
    for rule in ("ruleR5", "ruleR6", "ruleR7"):
        monkeypatch.setattr(FCI, rule, lambda graph, changed, verbose: changed)
    seen, rule0, rule4 = {}, FCI.rule0, FCI.doDdpOrientation
    monkeypatch.setattr(FCI, "rule0", lambda *given: (seen.update(sets=given[2]), rule0(*given)))
    monkeypatch.setattr(FCI, "doDdpOrientation", lambda *given: seen.update(r4=True) or rule4(*given))

    def run(data, test, **options):
        seen.clear()
        graph = FCI.fci(data, test, 0.01, show_progress=False, **options)[0].graph.T
        return np.select([graph == 2, graph == 1, graph == -1], [CIRCLE, HEAD, TAIL]), seen

    return run


def test_plain_fci_agrees_with_causal_learn_on_an_oracle(causal_learn):
    """Its R4 and R9 miss some paths. Where they do, the enumeration shows that our mark is compelled."""
    rng, same = np.random.default_rng(0), 0
    discriminated = [admg("AB BD CD", "BC"), admg("AB BD", "BC CD")]
    for graph in [*discriminated, *(random_admg(rng, 6, 0.35, 0.15) for _ in range(28))]:
        theirs, _ = causal_learn(np.zeros((9, len(graph.nodes))), "d_separation", true_dag=dag_of(graph))
        ours = discover_from_graph(graph, max_candidates=1).marks["ifci"]
        same += (ours == theirs).all()
        if (ours != theirs).any():
            assert not scoring.wrong_marks(theirs, ours) and (ours == by_enumeration_alone(graph)).all()
    print(f"\noracle: the same on {same} of 30", file=sys.stderr)
    assert same >= 29


def test_plain_fci_agrees_with_causal_learn_on_data_or_we_know_why(causal_learn):
    rng, outcomes = np.random.default_rng(0), Counter()
    for _ in range(30):
        graph = random_admg(rng, 5, 0.5, 0.2)
        data = simulate(rng, graph, [()], 5000)[list(graph.nodes)]
        (theirs, seen), ours = causal_learn(data.to_numpy(), "fisherz"), discover(data).marks["ifci"]
        assert not (ours > 0)[theirs == 0].any()
        if (ours == theirs).all():
            outcomes["the same"] += 1
        elif (theirs > 0)[ours == 0].any():
            outcomes["it skipped a set that separates"] += 1
            test = CIT(data.to_numpy(), "fisherz")
            for a, b in np.argwhere((theirs > 0) & (ours == 0)).tolist():
                assert max(test(a, b, bits(s)) for s in range(32) if not s & (1 << a | 1 << b)) > 0.01
        else:
            sets = {
                tuple(sorted(map(int, pair))): sum(1 << int(n) for n in own)
                for pair, own in seen["sets"].items()
            }
            adjacent = [int((row > 0) @ (1 << np.arange(5))) for row in theirs]
            pag = rules.orient(Skeleton(Design(graph.nodes, (0,)), adjacent, sets))
            if (pag.marks() == theirs).all():
                outcomes["it joins all separating sets"] += 1
            elif not scoring.wrong_marks(theirs, pag.marks()):
                outcomes["it leaves circles that its own sets fill"] += 1
            else:  # Its R4 makes tests of its own. And where no graph fits, the order of the rules matters.
                outcomes["its R4, or a contradiction"] += 1
                assert "r4" in seen or list_members(pag, 1000).status == "empty"
    print(f"\ndata: {dict(outcomes)}", file=sys.stderr)
    assert outcomes["the same"] >= 24


def test_fishers_z_equals_causal_learns(table):
    rows = table.iloc[:60, :4]
    ours, theirs = data_test(Design(tuple(rows), (0,)), [rows], None, None), CIT(rows.to_numpy(), "fisherz")
    for a, b, given in [(1, 3, 0), (1, 3, 1), (2, 3, 3)]:
        assert ours(a, b, given) == pytest.approx(theirs(a, b, bits(given)), rel=1e-6)


def chow(first, second, y, given):
    """Chow's test and the F test of variances, from three regressions."""
    residuals = [
        np.linalg.lstsq(rows[given].assign(one=1.0), rows[y])[1][0]
        for rows in (first, second, pd.concat([first, second]))
    ]
    terms, apart = len(given) + 1, sum(residuals[:2])
    m, n = len(first) - terms, len(second) - terms
    means = stats.f.sf((residuals[2] - apart) / terms / (apart / (m + n)), terms, m + n)
    tails = [
        max(stats.kurtosis(OLS(rows[y], rows[given].assign(one=1.0)).fit().resid), 0)
        for rows in (first, second)
    ]
    below = stats.f.cdf(residuals[0] / m / (residuals[1] / n), m / (1 + tails[0] / 2), n / (1 + tails[1] / 2))
    return stats.combine_pvalues([means, 2 * min(below, 1 - below)], method="tippett").pvalue


def test_invariance_equals_three_regressions_even_when_pairs_share_an_f_node():
    rng = np.random.default_rng(0)
    frames = [pd.DataFrame(rng.normal(0.1 * n, size=(20 + 5 * n, 3)), columns=[*"ABC"]) for n in range(4)]
    design = Design.of("ABC", [[], "A", "B", ["A", "B"]])
    assert design.pairs == {1: [(0, 1), (2, 3)], 2: [(0, 2), (1, 3)], 3: [(0, 3), (1, 2)]}
    test = data_test(design, frames, None, None)
    for given in (0, 3):
        p_values = [chow(frames[i], frames[j], "C", list(design.names(given))) for i, j in ((0, 2), (1, 3))]
        assert test(2, 4, given) == pytest.approx(stats.combine_pvalues(p_values).pvalue)


def test_the_tests_hold_their_level_and_see_a_change_of_variance_or_a_flip_of_sign():
    rng, design = np.random.default_rng(0), Design.of("ABC", [[], "A"])

    def p_values(scale=1, slope=0):
        first, second = rng.normal(size=(2, 50, 3))
        second[:, 0] = 2 + 3 * second[:, 0]
        for rows, sign, noise in ((first, 1, 1), (second, -1, scale)):
            rows[:, 2] = noise * rows[:, 2] + rows[:, 0] + sign * slope * rows[:, 1]
        test = data_test(design, [pd.DataFrame(first), pd.DataFrame(second)], None, None)
        return test(1, 2, 1), test(2, 3, 1)

    assert (
        min(
            stats.kstest(own, "uniform").pvalue for own in zip(*(p_values() for _ in range(200)), strict=True)
        )
        > 0.01
    )
    assert p_values(scale=3)[1] < 1e-6 and p_values(slope=1)[0] < 1e-6


@pytest.mark.parametrize("noise", ["exponential", "lognormal"])
def test_heavy_tails_do_not_look_like_a_change(noise):
    rng, design = np.random.default_rng(0), Design.of("AB", [[], "A"])
    draws = getattr(rng, noise)(size=(200, 2, 500, 2))
    p_values = [data_test(design, [*map(pd.DataFrame, each)], None, None)(1, 2, 1) for each in draws]
    assert np.mean(np.array(p_values) < 0.01) < 0.07


def test_data_gives_the_oracles_graph_at_any_scale_and_is_left_alone(table):
    odd = table.assign(A=table["A"] * 1e200, B=table["B"] * 1e-200, C=table["C"] + 1e9, note="text")
    odd = odd.astype({"D": "Float32", "environment": "category"}).set_axis([7] * len(table))
    before = odd.copy()
    found = discover(odd, variables=[*"ABCD"], **LABELLED)
    assert str(found) == str(discover_from_graph(HARD, targets=AB))
    pd.testing.assert_frame_equal(odd, before)


@pytest.mark.parametrize("seed", range(4))
def test_senseless_tests_end_with_the_same_graph_in_any_order(seed):
    def p_value(*question):
        return random.Random(str([seed, *map(sorted, question)])).random()

    options = {
        "data": pd.DataFrame(0, range(6), [*"ABCDEFG"]).assign(arm=[0, 1, 1, 2, 2, 2]),
        "environment": "arm",
        "alpha": 0.97,
        "independence_test": lambda rows, x, y, given: p_value([len(rows)], [x, y], given),
        "invariance_test": lambda one, other, y, given: p_value([len(one), len(other)], [y], given),
    }
    order = np.random.default_rng(seed).permutation(7)
    found = discover(targets={0: [], 1: "A", 2: ["B", "C"]}, **options)
    again = discover(
        targets={2: ["C", "B"], 1: "A", 0: []}, variables=np.array([*"ABCDEFG"])[order], **options
    )
    for stage, marks in found.marks.items():
        assert (marks[np.ix_(order, order)] == again.marks[stage]).all()
        assert not scoring.wrong_marks(found.marks["ifci"], marks)
        assert (marks.T[marks == TAIL] == HEAD).all()
    assert "enumeration is empty" in str(found) and edges(found) == edges(found, "local")


def test_rules_that_disagree_leave_arrowheads_and_say_so():
    """A --> B <-- C and D --> E <-- F, but the tests call neither B nor E a collider on the edge B, E."""
    joined = {"AB", "BC", "BE", "DE", "EF"}

    def independence(rows, x, y, given):
        return float(x + y not in joined and (x + y in ("AC", "DF") or bool({"B", "E"} & set(given))))

    found = discover(pd.DataFrame(0, [0], [*"ABCDEF"]), independence_test=independence)
    assert "B <-> E" in edges(found) and found.status == "empty"
    assert "The rules disagree on the edges between: B and E." in found.warnings


def test_no_environment_need_be_observational():
    shifted = discover_from_graph(HARD, targets={"first": "A", "second": "B"})
    assert str(shifted) == str(discover_from_graph(HARD, targets=AB))


def test_equal_targets_are_pooled_with_a_warning_if_they_differ(table):
    halves = table.assign(environment=np.where(table.index < 2500, 2, table["environment"]))
    options = {"environment": "environment", "targets": {0: [], 1: ["A", "B"], 2: None}}
    assert str(discover(halves, **options)) == str(discover(table, **LABELLED))
    halves.loc[:2499, "D"] += 1
    assert "0 and 2 have equal targets and were pooled, but differ in: D." in str(discover(halves, **options))


def test_wrong_targets_are_reported(table):
    found = discover(table, environment="environment", targets={0: [], 1: "D"})
    assert "no target explains: B; C." in str(found) and "show no change between some environments: D" in str(
        found
    )
    assert found.status == "empty"


def test_limits_on_the_search(table):
    found = discover(table[:5000], max_conditioning=0, variables=[*"ABCD"])
    assert len(found.edges()) == 5 and "Raise max_conditioning" in str(found)
    assert "max_conditioning" not in str(discover(table[:5000], max_conditioning=2, variables=[*"ABCD"]))
    found = discover(table, max_tests=20, **LABELLED)
    assert found.tests_ran_out and "1 or more variables were not all tried" in str(found)


def test_a_users_own_tests_on_words():
    rng = np.random.default_rng(0)
    treated = np.arange(2000) % 2
    cause = rng.random(2000) < 0.3 + 0.4 * treated
    data = pd.DataFrame({0: cause, 1: cause ^ (rng.random(2000) < 0.1)}).map(lambda x: "yes" if x else "no")

    def independence(rows, x, y, given):
        groups = [own for _, own in rows.groupby(given)] if given else [rows]
        found = [stats.chi2_contingency(pd.crosstab(own[x].values, own[y].values)) for own in groups]
        return stats.chi2.sf(sum(each.statistic for each in found), len(found))

    def invariance(first, second, y, given):
        return independence(pd.concat([first.assign(side=0), second.assign(side=1)]), "side", y, given)

    options = {"independence_test": independence, "invariance_test": invariance, "targets": {0: [], 1: [0]}}
    assert edges(discover(data.assign(arm=treated), environment="arm", **options)) == {"0 --> 1"}


def test_dot_survives_any_name_and_the_drawing_highlights():
    names = dict(zip("ABCD", ['say "hi"', "back\\", "a -> b; {c}\n", r"$\frac$"], strict=True))
    edge_lists = ([(names[a], names[b]) for a, b in own] for own in (HARD.directed, HARD.bidirected))
    found = discover_from_graph(Admg(*edge_lists), targets=[[], [names["A"], names["B"]]])
    lines = found.to_dot().splitlines()
    assert len(lines) == 10 and r'  "a -> b; {c}\n";' in lines
    (new,) = [line for line in lines if "penwidth" in line]
    assert new.startswith(
        r'  "back\\" -> "say \"hi\"" [dir=both, arrowtail=none, arrowhead=normal, color="#0072'
    )
    figure = found.draw()
    assert not any(text.get_parse_math() for text in figure.axes[0].texts)
    assert Counter(line.get_color() for line in figure.axes[0].lines) == {"#444444": 7, "#0072B2": 1}


def test_scores():
    truth, found = (discover_from_graph(HARD, targets=AB).marks[stage] for stage in ("enumeration", "local"))
    assert (scoring.shd(found, truth), scoring.endpoint_f1(found, truth)) == (1, 12 / 13)
    assert (scoring.wrong_marks(found, truth), scoring.wrong_marks(truth, found)) == (0, 1)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.to_numpy(), {}, "must be a pandas DataFrame"),
        (lambda t: t[:0], {}, "no rows"),
        (lambda t: t[:5003], {}, "need 7 rows or more in the environment 1; got 3"),
        (lambda t: t.assign(B=t["B"].mask(t.index == 3)), {}, "'B' is missing in row 3"),
        (lambda t: t.assign(B=t["B"].mask(t.index == 3, np.inf)), {}, "'B' is infinite in row 3"),
        (lambda t: t.assign(B=t["B"].mask(t.index >= 5000, 1)), {}, "'B' is constant in the environment 1"),
        (lambda t: t.assign(E=t["A"] - 2 * t["D"]), {}, "A, D, E are collinear"),
        (lambda t: t.assign(E="x"), {}, "'E' holds .* not numbers"),
        (lambda t: t.rename(columns={"D": "C"}), {}, "two columns named 'C'"),
        (None, {"environment": "enviroment"}, "Did you mean 'environment'"),
        (None, {"environment": None}, "give both"),
        (None, {"variables": ["A"]}, "at least two variables"),
        (None, {"variables": ["A", "environment"]}, "cannot also be a variable"),
        (None, {"targets": AB}, "must map each environment"),
        (None, {"targets": {0: []}}, "lacks the environment 1"),
        (None, {"targets": {"0": [], 1: []}}, "no row is in the environment '0'. The data has 0, 1"),
        (None, {"targets": {0: [], 1: ["Z"]}}, "'Z' is not a variable"),
        (None, {"alpha": 1}, "alpha must be below 1"),
        (None, {"max_candidates": 0}, "max_candidates must be"),
        (None, {"independence_test": "fisherz"}, "must be a function"),
        (None, {"invariance_test": lambda *_: np.nan}, "invariance_test must return a p-value"),
    ],
)
def test_bad_data(table, change, options, message):
    with pytest.raises(InputError, match=message):
        discover(change(table) if change else table, **LABELLED | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: admg("AB BC CA"), "cycle: A -> B -> C -> A"),
        (lambda: admg("AA"), "pair of different names"),
        (lambda: Admg(["AB"]), "pair of different names"),
        (lambda: Admg(), "at least two nodes"),
        (lambda: discover_from_graph([("A", "B")]), "must be an Admg"),
        (lambda: discover_from_graph(HARD, targets=[]), "no environment"),
        (lambda: discover_from_graph(HARD, targets="AB"), "must list each"),
        (lambda: discover_from_graph(HARD).edges(stage="fast"), "unknown stage"),
    ],
)
def test_bad_graphs(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_one_mistyped_value_does_not_change_the_graph(table):
    mistyped = table.copy()
    mistyped.loc[7, "A"] = 1e6
    found = discover(mistyped, **LABELLED)
    assert edges(found) == edges(discover_from_graph(HARD, targets=AB)) and found.status == "complete"
    assert found.warnings == ("Rows with a wild value were left out, at the index: 7.",)
    assert edges(discover(mistyped, keep_wild_rows=True, **LABELLED)) != edges(found)


def test_a_long_tail_and_a_rare_category_keep_their_rows():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"tail": rng.exponential(size=5000), "rare": np.arange(5000) < 9})
    rows["mostly_zero"] = np.where(np.arange(5000) % 25, rng.normal(0, 1e-3, 5000), 9)
    assert not any("wild" in text for text in discover(rows).warnings)


def test_a_graph_that_no_member_fits_is_labelled_wherever_it_goes(table):
    found = discover(table, environment="environment", targets={0: [], 1: "D"})
    assert "in doubt" in found.to_dot() and "in doubt" in found.draw().axes[0].get_title()
    assert "in doubt" not in discover(table, **LABELLED).to_dot()
