"""ACE's losses, samplers and exact distributions, against closed forms, brute force and torchgfn."""

import itertools
import json
import math
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import chisquare

from hwbed import InputError
from hwbed.methods import ace
from hwbed.methods.ace import explorers
from hwbed.methods.ace.environment import Space
from hwbed.methods.ace.names import METHODS
from hwbed.methods.ace.network import Network
from hwbed.methods.ace.study import instances
from hwbed.methods.ace.study.cells import environment_of
from hwbed.methods.ace.study.settings import Packing
from hwbed.methods.ace.trainer import Recipe, Trainer
from hwbed.methods.ace.walks import TableWalker, Trajectories, Walker, walker_for

CPU = torch.device("cpu")
SMALL = {
    "grid": lambda: ace.Hypergrid(4, floor=0.1),
    "bits": lambda: ace.BitSequences([[0, 1, 1], [1, 0, 0]], word=1, radius=0),
    "knapsack": lambda: ace.Knapsack([1, 2, 2, 3], [1, 2, 1.5, 2.5], 5, goal=4.5),
}
QUICK = {"seed": 0, "hidden": (16,), "device": "cpu"}


def rng(seed=0):
    return np.random.default_rng(seed)


def random_network(environment, backward="learned", scale=4):
    network = Network(Space(environment), (8,), backward, rng(), CPU)
    with torch.no_grad():
        network.policy.weight_1 *= scale
        network.log_z += 0.7
    return network


class Three(ace.BitSequences):
    """One choice among objects of rewards 16, 16 and 1."""

    def __init__(self):
        super().__init__([[0, 0]], word=2)

    def forward_mask(self, states):
        return super().forward_mask(states) & [True, True, True, False, True]

    def log_reward(self, states):
        return np.log([16, 16, 1])[states[:, 0]]


def trainer_with_frozen_sampler(implied, method="ace", alpha=0.3):
    recipe = Recipe(method, "uniform", (), 0.05, 0.1, alpha, 0.25, 0.3, 0.01)
    trainer = Trainer(Space(Three()), recipe, 0, CPU)
    trainer._start_log_z = lambda *_: None
    trainer.canonical.requires_grad_(False)
    trainer.canonical.policy.weight_0.zero_()
    trainer.canonical.policy.bias_0[:3] = torch.tensor(implied).log()
    trainer.canonical.log_z.fill_(math.log(sum(implied)))
    return trainer


@pytest.mark.parametrize(
    ("implied", "method", "alpha", "flows"),
    [
        ((16, 1, 0.1), "ace-paper", 0.3, (0, 2, 1)),
        ((16, 1, 0.1), "tempered", 0.3, (2, 2, 1)),
        ((16, 16, 1), "ace", 1.5, (2, 2, 1)),
        ((16, 16, 1), "ace-paper", 0.3, (0, 0, 0)),
    ],
)
def test_the_explorer_learns_its_ideal_flows(implied, method, alpha, flows):
    trainer = trainer_with_frozen_sampler(implied, method, alpha)
    trainer.optimizer.param_groups[0]["betas"] = trainer.optimizer.param_groups[1]["betas"] = (0.7, 0.9)
    for step in range(130):
        for group in trainer.optimizer.param_groups:
            group["lr"] = 0.2 * 0.975**step
        drawn, objects = trainer.draw(32)
        figures = trainer.update(drawn, trainer.space.log_reward(objects))
    explorer = ace.Sampler(trainer.explorer)
    learned = math.exp(explorer.log_z) * ace.Exact(Three()).probabilities(explorer)
    # The pull towards 0 fades as the flow's square, so a flagged object keeps a little.
    assert (abs(learned - flows) < np.where(flows, 0.03, 0.15)).all()
    if method == "ace-paper":
        weight = sum(implied) / (sum(implied) + sum(flows))
    else:  # In units of the best reward, 16, whose fourth root is 2.
        weight = sum(implied) / 16 / (sum(implied) / 16 + sum(flows) / 2)
    assert figures["weight"] == pytest.approx(weight, abs=0.006)


def test_the_losses_at_known_points():
    zero, flags = torch.zeros(2), torch.tensor([True, False])
    assert explorers.divergent_balance(zero, flags).tolist() == pytest.approx([0.480453, 0], abs=1e-6)
    weight = explorers.canonical_weight(*torch.tensor([17.1, 3], requires_grad=True).log())
    assert weight.item() == pytest.approx(0.8507, abs=5e-5) and not weight.requires_grad
    assert explorers.teacher_log_bonus(torch.tensor([-2, 2, 0])).exp() == pytest.approx(
        [80.001, 4.001, 0.001]
    )
    rewards = explorers.with_novelty(torch.tensor([1.0, 3]).log(), torch.tensor([0.5, 0])).exp()
    assert rewards.tolist() == pytest.approx([2, 3])


@pytest.mark.parametrize("fell_behind", [False, True])
@pytest.mark.parametrize(
    ("method", "weight"),
    [("ace", 17.1 / 25.1), ("ace-paper", 17.1 / 18.1), ("ace-even", 0.5), ("teacher", 0.5)],
)
def test_the_canonical_loss_mixes_both_halves(method, weight, fell_behind):
    trainer = trainer_with_frozen_sampler((16, 1, 0.1), method)
    drawn, objects = trainer.draw(21)
    trainer.fell_behind, trainer.best_log_reward = fell_behind, Three().log_reward(objects).max()
    sizes = np.log([1, 16, 10])[objects[:, 0]]
    squares = np.where(fell_behind & (sizes > 1), 2 * sizes - 1, sizes**2)
    figures = trainer.losses(drawn, torch.from_numpy(Three().log_reward(objects)))[1]
    expected = weight * squares[:10].mean() + (1 - weight) * squares[10:].mean()
    assert figures["loss"].item() == pytest.approx(expected, rel=1e-5)
    assert figures["flagged"].item() == pytest.approx((objects[10:] == 0).mean() * (method != "teacher"))


@pytest.mark.parametrize("backward", ["uniform", "learned"])
def test_trajectory_balance_and_its_gradient_match_torchgfn(backward):
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip("gfn")
        from gfn.gflownet import TBGFlowNet
        from gfn.gym import HyperGrid
        from gfn.modules import DiscretePolicyEstimator

    class Head(torch.nn.Module):
        def __init__(self, logits):
            super().__init__()
            self.forward = lambda x: logits(network.policy(x))

    grid, theirs = ace.Hypergrid(8, floor=0.1), HyperGrid(2, 8, R0=0.1)
    network = random_network(grid, backward)
    with torch.no_grad():
        network.policy.bias_1[2] -= 2  # Longer trajectories.
    heads = (lambda y: y[:, :3], (lambda y: y[:, 3:]) if backward == "learned" else lambda y: 0 * y[:, :2])
    policies = [
        DiscretePolicyEstimator(Head(head), 3, theirs.preprocessor, is_backward=bool(index))
        for index, head in enumerate(heads)
    ]
    model = TBGFlowNet(*policies, logZ=0.7)
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        drawn = model.sample_trajectories(theirs, n_samples=24)
        expected = model.loss(theirs, drawn, recalculate_all_logprobs=True)
    rows = []
    for owner, length in enumerate(drawn.when_is_done.tolist()):
        actions = [-1, *drawn.actions.tensor[:length, owner, 0].tolist()]
        rows += [
            (drawn.states.tensor[t, owner].numpy(), actions[t + 1], actions[t], owner) for t in range(length)
        ]
    walks = Trajectories(*map(np.array, zip(*rows, strict=True)), drawn.last_states.tensor.numpy())
    loss = (network.log_flow(walks) - torch.from_numpy(grid.log_reward(walks.objects))).square().mean()
    assert len(rows) > 100 and loss.item() == pytest.approx(expected.item(), rel=1e-5)
    ours, reference = (torch.autograd.grad(each, network.policy.weight_0)[0] for each in (loss, expected))
    torch.testing.assert_close(ours, reference, atol=1e-4, rtol=1e-4)
    assert ace.Exact(grid).log_z == pytest.approx(theirs.log_partition, abs=1e-5)


@pytest.mark.parametrize("name", SMALL)
def test_exact_probabilities_match_a_sum_over_paths_and_samples(name):
    environment = SMALL[name]()
    network, exact = random_network(environment), ace.Exact(environment)
    sampler, total = ace.Sampler(network), {}

    def descend(state, chance):
        weights = np.exp(network.forward_logits(environment.features(state).astype(np.float32))[0])
        weights = weights * environment.forward_mask(state)[0]
        *moves, stop = weights / weights.sum()
        total[tuple(state[0])] = total.get(tuple(state[0]), 0) + chance * stop
        for action in np.flatnonzero(moves):
            descend(environment.step(state, np.array([action])), chance * moves[action])

    descend(environment.start[None], 1.0)
    summed, learned = np.array([total[tuple(x)] for x in exact.objects]), exact.probabilities(sampler)
    assert learned == pytest.approx(summed, abs=1e-6) and learned.sum() == pytest.approx(1)
    rewards = np.exp(environment.log_reward(exact.objects))
    assert exact.total_variation(sampler) == pytest.approx(
        abs(summed - rewards / rewards.sum()).sum() / 2, abs=1e-6
    )
    counts = (sampler.sample(6000, seed=0)[:, None] == exact.objects).all(2).sum(0)
    assert chisquare(counts, 6000 * learned).pvalue > 0.001


@pytest.mark.parametrize("backward", ["uniform", "learned"])
def test_a_backward_sample_estimates_the_implied_reward(backward):
    environment = SMALL["bits"]()
    # A sharper P_B has paths too rare to sample, and the estimate a heavy tail.
    network, exact = random_network(environment, backward, scale=1.5), ace.Exact(environment)
    walks = Walker(network.space).backward(network.backward_logits, exact.objects.repeat(2000, 0), rng())
    estimates = network.log_flow(walks).detach().exp().numpy().reshape(-1, 2000)
    errors = estimates.mean(1) - math.exp(0.7) * exact.probabilities(ace.Sampler(network))
    assert (abs(errors) < 4 * estimates.std(1) / 2000**0.5).all()


@pytest.mark.parametrize(("name", "backward"), list(itertools.product(SMALL, ["uniform", "learned"])))
def test_the_table_walks_as_the_reference_does(name, backward):
    network = random_network(SMALL[name](), backward)
    results = []
    for walker in (Walker(network.space), walker_for(network.space)):
        there = walker.forward(network.forward_logits, 30, rng(1), 0.2)
        both = there + walker.backward(network.backward_logits, there.objects, rng(2))
        rows = np.column_stack([both.owner, both.states, both.taken, both.arrived])
        results.append((sorted(rows.tolist()), both.objects.tolist(), network.log_flow(both).tolist()))
    assert isinstance(walker, TableWalker) and results[0][:2] == results[1][:2]
    assert results[0][2] == pytest.approx(results[1][2], abs=1e-5)


def test_epsilon_mixes_in_uniform_actions():
    logits = trainer_with_frozen_sampler((16, 1e-9, 1e-9)).canonical.forward_logits
    objects = Walker(Space(Three())).forward(logits, 3000, rng(), 0.3).objects
    assert chisquare(np.bincount(objects[:, 0]), [2400, 300, 300]).pvalue > 0.001


@pytest.mark.parametrize("method", METHODS)
def test_every_method_fits_a_small_target_on_its_budget(method):
    environment, asked = SMALL["bits"](), []
    exact, reward = ace.Exact(environment), environment.log_reward
    environment.log_reward = lambda states: asked.append(len(states)) or reward(states) - 500
    options = {"backward": "learned", "learning_rate": 0.03, "check": False} | QUICK
    run = ace.train(environment, method=method, evaluations=2245, **options)
    assert sum(asked) == run.trace["evaluations"].iloc[-1] == len(run.objects) == 2245
    assert run.log_rewards == pytest.approx(reward(run.objects) - 500) and run.trace["modes"].iloc[-1] == 2
    assert exact.total_variation(run.sampler) < 0.05 and abs(run.sampler.log_z + 500 - exact.log_z) < 0.1


@pytest.mark.parametrize("method", ["ace", "tempered"])
def test_both_samplers_stay_in_use_and_the_scale_of_the_reward_changes_nothing(method):
    runs = []
    for offset in (-300, 0, 300):
        environment = ace.BitSequences([[0, 1, 1], [1, 0, 0]], word=1, radius=0, offset=offset)
        runs.append(ace.train(environment, method=method, evaluations=320, trace_every=1, **QUICK))
    for run in runs:
        assert run.trace["weight"].between(0.2, 0.8).all()
        assert run.trace["weight"].tolist() == pytest.approx(runs[1].trace["weight"].tolist())
        assert (run.objects == runs[1].objects).all()


@pytest.mark.parametrize("method", ["ace", "tempered"])
def test_log_z_keeps_up_with_a_sharp_reward(method):
    environment = ace.BitSequences([[0, 1, 1, 0, 1, 0]], word=1, radius=0, sharpness=30)
    run = ace.train(environment, method=method, evaluations=3200, learning_rate=0.03, **QUICK)
    assert abs(run.sampler.log_z - ace.Exact(environment).log_z) < 5


@pytest.mark.parametrize("lag", [9, 40])  # Adam closes 10 nats in 100 steps.
@pytest.mark.parametrize("method", METHODS)
def test_log_z_is_lifted_only_when_far_behind_and_never_in_a_baseline(method, lag):
    trainer = trainer_with_frozen_sampler((16, 16, 1), method)
    trainer.canonical.log_z.requires_grad_()  # Adam moves it by 0.1.
    drawn, objects = trainer.draw(8)
    trainer.update(drawn, trainer.space.log_reward(objects) + lag)
    lifted = lag == 40 and method in ("ace", "tempered", "ace-even")
    assert trainer.fell_behind == lifted
    assert trainer.canonical.log_z.item() - math.log(33) == pytest.approx(39.1 if lifted else 0.1)


def test_the_lift_leaves_the_studys_knapsack_alone():
    plan = Packing()
    trainer = Trainer(Space(environment_of(plan)), Recipe("ace", **plan.recipe), 0, CPU)
    for _ in range(50):  # The lag peaks within these.
        drawn, objects = trainer.draw(plan.batch)
        trainer.update(drawn, trainer.space.log_reward(objects))
    assert not trainer.fell_behind


def test_an_explorer_with_nothing_left_to_find_still_counts():
    trainer = trainer_with_frozen_sampler((16, 16, 1))
    trainer.explorer.log_z.data.fill_(-30)
    drawn, objects = trainer.draw(32)
    assert trainer.update(drawn, trainer.space.log_reward(objects))["weight"] == 0.8


def test_a_space_too_large_to_list_trains_its_backward_policy():
    environment = ace.BitSequences([[1, 0] * 16], word=2, radius=8, offset=32)
    with pytest.raises(InputError, match="more than 1,000 states"):
        ace.Exact(environment, max_states=1000)
    run = ace.train(environment, evaluations=1920, backward="learned", learning_rate=0.02, **QUICK)
    assert environment.bits(run.sampler.sample(50, seed=0))[:, ::2].mean() > 0.6
    before = Network(Space(environment), (16,), "learned", rng().spawn(1)[0], CPU).policy.bias_1
    assert 0.01 < (run.sampler._network.policy.bias_1 - before)[65:].abs().mean() < 1


def test_a_seed_fixes_the_run_and_no_global_stream_is_used():
    state = torch.get_rng_state()
    with torch.no_grad():
        runs = [ace.train(SMALL["grid"](), evaluations=96, **QUICK | {"seed": seed}) for seed in (1, 1, 2)]
    assert runs[0].sampler.log_z == runs[1].sampler.log_z != runs[2].sampler.log_z
    assert torch.equal(state, torch.get_rng_state())


def test_the_grid_has_its_known_mass_and_is_symmetric_on_its_thresholds():
    exact = ace.Exact(ace.Hypergrid())
    assert math.exp(exact.log_z) == pytest.approx(104.0576) and len(exact.objects) == 576
    assert len(Space(ace.Hypergrid()).modes(exact.objects)) == 4
    grid = ace.Hypergrid(16)
    cells = ace.Exact(grid).objects
    assert (grid.log_reward(cells) == grid.log_reward(15 - cells)).all()


def test_bits_are_rewarded_by_hamming_distance():
    targets = np.array(instances.random_targets(8, 5, rng()))
    environment = ace.BitSequences(targets, radius=1, sharpness=2)
    objects = ace.Exact(environment).objects
    distances = (environment.bits(objects)[:, None] != targets).sum(2).min(1)
    assert len(objects) == 256 and (environment.log_reward(objects) == -2 * distances).all()
    assert sum(mode is not None for mode in environment.modes(objects)) == 5 * 9


def test_the_knapsack_lists_its_full_packings_and_greed_finds_the_best():
    sack = instances.random_knapsack(8, 30, density=0.5, goal=1, sharpness=3, offset=0.5, rng=rng())
    subsets = np.array(list(itertools.product((0, 1), repeat=8)))
    loads = subsets @ sack.weights
    full = subsets[(loads <= 30) & ((loads[:, None] + sack.weights > 30) | (subsets == 1)).all(1)]
    assert sorted(ace.Exact(sack).objects.tolist()) == full.tolist()
    assert max(x @ sack.profits @ x for x in full) == sack.goal
    assert sack.log_reward(full) == pytest.approx(0.5 + 3 * (sack.worth(full) / sack.goal - 1))


@pytest.fixture
def saved(tmp_path):
    sampler = ace.Sampler(random_network(SMALL["grid"]()))
    sampler.save(tmp_path / "sampler.safetensors")
    return sampler, tmp_path / "sampler.safetensors"


def test_a_saved_sampler_draws_the_same_objects(saved):
    sampler, path = saved
    loaded = ace.Sampler.load(path, SMALL["grid"](), device="cpu")
    assert loaded.log_z == sampler.log_z and (loaded.sample(99, seed=3) == sampler.sample(99, seed=3)).all()
    with pytest.raises(InputError, match=r"another environment.*features is 8"):
        ace.Sampler.load(path, ace.Hypergrid(5))
    (path.parent / "folder").mkdir()
    with pytest.raises(InputError, match="cannot write"):
        sampler.save(path.parent / "folder")
    assert len(list(path.parent.iterdir())) == 2
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="cut short"):
        ace.Sampler.load(path, SMALL["grid"]())
    with pytest.raises(InputError, match="cannot read"):
        ace.Sampler.load(path.parent / "absent", SMALL["grid"]())


@pytest.mark.parametrize(
    ("changes", "log_z", "message"),
    [
        ({"format_version": 2, "new": 1}, 0.0, "Upgrade hwbed"),
        ({"hidden": [2_000_000_000]}, 0.0, "do not match"),
        ({"backward": "uniform"}, 0.0, "do not match"),
        ({}, math.nan, "not finite"),
    ],
)
def test_a_newer_or_damaged_sampler_is_refused(changes, log_z, message, saved):
    version_1 = {"format_version": 1, "hidden": [8], "backward": "learned", "actions": 2, "features": 8}
    metadata = {"hwbed.ace.sampler": json.dumps(version_1 | {"start": [0, 0]} | changes)}
    other = saved[1].with_name("other")
    save_file(load_file(saved[1]) | {"log_z": torch.tensor(log_z)}, other, metadata)
    with pytest.raises(InputError, match=f"other.*{message}"):
        ace.Sampler.load(other, SMALL["grid"]())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "tempred"}, "Did you mean 'tempered'"),
        ({"evaluations": 5}, "at least 32"),
        ({"alpha": math.nan}, "alpha must be"),
        ({"epsilon": 2}, "at most 1"),
        ({"hidden": 64}, "list the layers"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        ace.train(SMALL["grid"](), **{"evaluations": 64, "seed": 0} | options)
