"""The gate as a gateway uses it: threads, late feedback, budgets that renew, and switches that take time."""

import heapq
import json
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from stored_files import STORED

from hwbed import InputError
from hwbed.methods.admission import Gate
from hwbed.methods.admission.saddle import Samples

USES = {"a": [1.0, 0.0], "b": [0.0, 1.0]}


def new_gate(**changes):
    terms = {
        "configurations": ["a", "b"],
        "budget": [30, 90],
        "horizon": 300,
        "most_reward": 2,
        "most_consumption": 1,
    }
    return Gate(**terms | changes)


def drive(gate, periods):
    decisions = []
    for period in periods:
        name, reward = gate.choose(), 2 * np.random.default_rng(period).random()
        decisions.append((name, gate.offer(reward, [name == "a", name == "b"], at_most=[1, 1])))
        if decisions[-1][1]:
            gate.refund([name == "b", name == "a"])
    return decisions


def test_each_configuration_is_sampled_before_any_is_admitted():
    gate = new_gate(budget=[1e9, 1e9])
    assert drive(gate, range(3))[:2] == [("a", False), ("b", False)] and gate.remaining != (1e9, 1e9)


@pytest.mark.parametrize("options", [{}, {"dwell": 40}, {"switch_periods": 5}], ids=str)
@pytest.mark.parametrize("stop", [0, 1, 101])
def test_a_restored_gate_goes_on_exactly(tmp_path, stop, options):
    whole, part = new_gate(**options), new_gate(**options)
    decisions = drive(whole, range(300))
    drive(part, range(stop))
    part.save(tmp_path / "gate.json")
    restored = Gate.load(tmp_path / "gate.json")
    assert drive(restored, range(stop, 300)) == decisions[stop:]
    assert (restored.remaining, restored.prices, restored.mixture) == (
        whole.remaining,
        whole.prices,
        whole.mixture,
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "Upgrade"),
        ({"observed": [[1], []]}, "damaged"),
        ({"random": {}}, "damaged"),
        ({"remaining": [1]}, "damaged"),
        ({"remaining": [1, 1e6]}, "damaged"),
        ({"tickets": [[1, [0, 0, 0, 1, [1, 1], [1, 1]]]]}, "damaged"),
    ],
)
def test_a_damaged_or_newer_gate_is_refused(tmp_path, changes, message):
    new_gate().save(path := tmp_path / "gate.json")
    saved = json.loads(path.read_text())
    (saved["state"]["budget"] if "remaining" in changes else saved).update(changes)
    path.write_text(json.dumps(saved))
    with pytest.raises(InputError, match=message):
        Gate.load(path)


def chosen(**changes):
    (gate := new_gate(**changes)).choose()
    return gate


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: new_gate(budget=[1, -2]), "budget[1]: must be above zero; got -2"),
        (lambda: new_gate(budget={"gpu": 1}), "expected a list"),
        (lambda: new_gate(most_consumption=[1, 2, 3]), "a number for each resource"),
        (lambda: new_gate(configurations=["a", "a"]), "a is listed twice"),
        (lambda: new_gate(configurations="ab"), "expected a list"),
        (lambda: new_gate(horizon=0), "horizon"),
        (lambda: new_gate(alpha=-1), "alpha"),
        (lambda: new_gate().offer(1, [1, 1]), "call choose()"),
        (lambda: new_gate().refund([1, 0]), "more than `at_most`"),
        (lambda: new_gate().save("no/such/folder"), "cannot write"),
        (lambda: chosen().offer(float("nan"), [1, 1]), "reward: must be a finite number; got nan"),
        (lambda: chosen().offer(1, [1, np.nan]), "finite and not negative"),
        (lambda: chosen().offer(1, [1, 1], at_most=[2, 0.5]), "less than the consumption"),
        (lambda: chosen().offer(1, {0: 5, 1: 5}), "a list of 2"),
        (lambda: new_gate(seed=-1), "seed"),
        (lambda: new_gate(most_in_flight={"c": 1}), "unknown configuration 'c'"),
        (lambda: new_gate(capacity={"a": [1]}), "capacity.a: expected a list of 2"),
        (lambda: new_gate(switch_periods=3, dwell=9), "its own turns"),
        (lambda: new_gate(renew_s=60, paced=False), "always paced"),
        (lambda: new_gate(renew_s=60).refund([0, 0]), "use admit and settle"),
        (lambda: new_gate().offer(1, [1, 1], configuration="c"), "unknown configuration 'c'"),
        (lambda: new_gate().settle(None), "None is not open"),
        (lambda: new_gate().solve(), "no request of a has been seen"),
        (lambda: chosen().offer(1, [1e308, 0]), "finite and not negative"),
        (lambda: chosen().offer(1, [1]), "a list of 2"),
        (lambda: drive(new_gate(horizon=2), range(3)), "horizon of 2 periods is over"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=re.escape(message)):
        call()


def test_a_refused_offer_changes_nothing():
    gate, other = chosen(), chosen()
    with pytest.raises(InputError):
        gate.offer(1, [1, -1])
    assert drive(gate, range(50)) == drive(other, range(50))


@pytest.mark.parametrize("huge", [1e9, 1e19, 1e99])
def test_one_huge_request_upsets_nothing(huge):
    gate = chosen()
    assert not gate.offer(1, [huge, 0])
    assert sum(accepted for _, accepted in drive(gate, range(299))) > 60


def test_a_first_version_gate_keeps_its_choice_and_its_reserve(tmp_path):
    saved = json.loads((STORED / "gate/gate.json").read_text()) | {
        "column": [0, [1.0], 1.0],
        "reserved": [2.0],
    }
    (path := tmp_path / "gate.json").write_text(json.dumps(saved))
    Gate.load(path).save(path)
    gate = Gate.load(path)
    gate.refund([2])
    assert gate.offer(0.9, [0.25]) and gate.remaining == pytest.approx([saved["remaining"][0] + 1.75])
    assert json.loads(path.read_text())["observed"] == saved["observed"]


def rewards(count, seed=0):
    return np.random.default_rng(seed).uniform(0, 2, count).tolist()


def test_overlapping_requests_are_each_learnt_under_their_own_configuration():
    gate = new_gate(budget=[1e3, 1e3], alpha=0)
    first, second = gate.choose(), gate.choose()
    with ThreadPoolExecutor(1) as other, pytest.raises(InputError, match="Give this one's `configuration`"):
        other.submit(gate.offer, 1, [1, 1]).result()
    assert (first, second) == ("a", "b")
    gate.offer(0.1, [1, 0], configuration=first)
    gate.offer(2, [0, 1], configuration=second)
    assert gate.choose() == "b" and gate.mixture == pytest.approx({"a": 0, "b": 1})


@pytest.mark.parametrize("by_ticket", [False, True])
def test_no_budget_is_exceeded_under_eight_threads(by_ticket):
    """The gate learns that requests are cheap. They then cost far more, so only the budget stops it."""
    gate = new_gate(budget=[150, 150], horizon=3200)
    for name, use in USES.items():
        for _ in range(2000):
            gate.observe(1, [each / 1000 for each in use], configuration=name)

    def client(seed):
        spent = np.zeros(2)
        for reward in rewards(400, seed):
            use = USES[gate.choose()]
            if by_ticket and (ticket := gate.admit(1e3 * reward, use, at_most=[2, 2])):
                gate.settle(ticket, consumption=use)
                spent += use
            elif not by_ticket and gate.offer(1e3 * reward, use):
                spent += use
        return spent

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            spent = sum(threads.map(client, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert gate.period == 3200 and gate.in_flight == {"a": 0, "b": 0}
    assert 148 <= spent.max() <= 150 and gate.remaining == tuple(150 - spent)


def test_a_call_takes_a_few_passes_over_a_bounded_history(monkeypatch, tmp_path):
    gate, passes, admitted = (
        new_gate(budget=[400, 1200], horizon=4000, history=200, patience=50),
        [],
        Samples.admitted,
    )
    monkeypatch.setattr(Samples, "admitted", lambda own, at: passes[-1].append(own) or admitted(own, at))
    for reward in rewards(4000):
        passes.append([])
        gate.admit(reward, USES[gate.choose()])  # No ticket is ever settled.
    late = passes[256:]
    assert 0 < max(map(len, late)) <= 6 and max(len(own.rewards) for each in late for own in each) == 200
    assert 0 < sum(gate.in_flight.values()) <= 50 and gate.prices == pytest.approx((1.2, 1.2), abs=0.25)
    left = gate.remaining
    gate.settle(1, consumption=[0, 0])  # It has been given up, and keeps its charge.
    assert gate.remaining == left


def test_late_feedback_corrects_the_estimates():
    """Both promise the same. `a` really pays half, and `b` really uses twice as much."""
    gate, tickets, names = new_gate(budget=[1600], horizon=4000, paced=True), [], []
    for reward in rewards(3600):
        names.append(name := gate.choose())
        if ticket := gate.admit(reward, [0.5], at_most=[1]):
            truth = (reward / 2, [0.5]) if name == "a" else (reward, [1])
            tickets.append((ticket, *truth))
        if len(tickets) > 20:
            ticket, paid, used = tickets.pop(len(tickets) // 3)
            gate.settle(ticket, reward=paid, consumption=used)
    # The budget buys b's best 40%, which earn 0.64 a period at a price of 1.2, or a's best 80%, for 0.48.
    assert names[1800:].count("b") > 0.7 * 1800 and gate.prices[0] == pytest.approx(1.2, abs=0.2)
    with pytest.raises(InputError, match="not open"):
        gate.settle(ticket)


def test_use_above_the_charge_is_taken_from_that_resource_alone():
    gate = new_gate()
    drive(gate, range(9))
    before = gate.remaining
    gate.settle(gate.admit(1e3, [1, 0], configuration="a"), consumption=[50, 0])
    assert gate.remaining == (before[0] - 50, before[1])
    assert not gate.offer(1e3, [1, 0], configuration="a") and gate.offer(1e3, [0, 1], configuration="b")


def renewing(requests_an_hour, hours, guess, **options):
    """Each period's clock, and a gate whose budget is for a day."""
    times_s = np.concatenate([3600 * (h + np.arange(n := requests_an_hour(h)) / n) for h in range(hours)])
    now = [0.0]
    gate = new_gate(budget=[120, 360], horizon=guess, renew_s=86_400, clock=lambda: now[0], **options)
    return times_s.tolist(), now, gate


@pytest.mark.parametrize("guess", [100, 20_000])
def test_a_daily_budget_renews_and_lasts_until_the_evening_peak(guess):
    times_s, now, gate = renewing(lambda hour: 125 if hour % 24 >= 18 else 25, 72, guess)
    spent, earned = np.zeros((3, 2)), np.zeros(3)
    for now[0], reward in zip(times_s, rewards(len(times_s)), strict=True):
        if gate.offer(reward, use := USES[gate.choose()]):
            spent[int(now[0] // 86_400)] += use
            earned[int(now[0] // 86_400)] += reward
    # A day has 1,200 requests, and the oracle earns 0.64 from each. Even spending in time earns 0.56.
    assert (spent <= [120, 360]).all() and earned[2] > 0.94 * 0.64 * 1200


def test_a_renewal_is_not_enlarged_by_an_old_ticket_or_by_the_clock_going_back():
    now = [10.0]
    gate = new_gate(configurations=["a"], budget=[50], renew_s=60, clock=lambda: now[0])
    gate.observe(1, [1e-6], configuration="a")
    gate.solve()
    old = gate.admit(1, [1], at_most=[40], configuration="a")
    assert gate.remaining == (10,) and not gate.admit(1, [1], at_most=[11], configuration="a")
    now[0] = 61
    assert gate.offer(1, [5], configuration="a")
    gate.settle(old, consumption=[1])
    for now[0] in (59, 62):
        assert gate.remaining == (45,)


def test_a_gate_saved_in_mid_solve_with_open_tickets_goes_on_exactly(tmp_path):
    times_s, now, gate = renewing(lambda hour: 40, 30, 900, history=64, most_in_flight={"b": 9})
    gates, tickets, under_way = [gate], [], 0
    for period, (now[0], reward) in enumerate(zip(times_s, rewards(1200), strict=True)):
        if period > 900 and gate._learner.solve and len(gates) == 1:
            gate.save(tmp_path / "gate.json")
            under_way = json.loads((tmp_path / "gate.json").read_text())["solving"][1]
            gates.append(Gate.load(tmp_path / "gate.json", clock=lambda: now[0]))
        (ticket,) = {each.admit(reward, USES[each.choose()], at_most=[2, 2]) for each in gates}
        tickets += [ticket] if ticket else []
        if len(tickets) > 8:
            for each in gates:
                each.settle(tickets[0], on_time=period % 7 > 0)
            del tickets[0]
    assert under_way > 0 and len({(each.remaining, each.prices) for each in gates}) == 1
    assert pickle.loads(pickle.dumps(chosen())).offer(1, [1, 0]) is False


@pytest.mark.parametrize(("always_late", "least"), [(0, 0.8), (0.3, 0.55)])
def test_late_answers_teach_a_limit_on_requests_in_flight(always_late, least):
    """A server answers every second period, in order, and 100 periods are on time. Some are late anyway."""
    gate, rng = new_gate(configurations=["a"], budget=[1e9], horizon=8000), np.random.default_rng(0)
    answers, free_at, timely = [], 0, []
    for period in range(8000):
        while answers and answers[0][0] <= period:
            _, ticket, on_time = heapq.heappop(answers)
            gate.settle(ticket, on_time=on_time)
            timely += [period] * on_time
        if ticket := gate.admit(1, [1], configuration="a"):
            free_at = max(free_at, period) + 2
            heapq.heappush(
                answers, (free_at + 40, ticket, free_at + 40 - period <= 100 and rng.random() >= always_late)
            )
    # With no limit nothing would be on time by now. The server can answer 2,000.
    assert sum(period >= 4000 for period in timely) > least * 2000


def switched(delay, *, logged, budget=(0.1, 0.3), periods=4000):
    gate = new_gate(budget=np.multiply(budget, periods), horizon=periods, switch_periods=delay)
    for name, use in USES.items() if logged else ():
        for reward in rewards(300, 1):
            gate.observe(reward, use, configuration=name)
    if logged:
        gate.solve()
    live, ready, switches, earned = None, 0, 0, 0.0
    for period, reward in enumerate(rewards(periods)):
        name = gate.choose()
        if live not in (None, name):
            ready, switches = period + delay, switches + 1
        live = name
        if period < ready:
            gate.skip()
        elif gate.offer(reward, USES[name]):
            earned += reward
    return earned / periods, switches


@pytest.mark.parametrize(("delay", "logged"), [(40, True), (800, True), (40, False), (2800, True)])
def test_a_gate_switches_only_where_that_pays(delay, logged):
    """With a share f of the periods served, mixing earns 0.8 − 0.16/f. `b` alone earns 0.51."""
    earned, switches = switched(delay, logged=logged)
    mixing = 0.8 - 0.16 / (1 - delay / 4000)
    assert earned == pytest.approx(max(mixing, 0.51), abs=0.02)
    assert (1 <= switches <= 3) if mixing > 0.51 else switches == 0
