"""ECo-MoE's library: the mixture's exact properties, PPO, the physics, and champions' files."""

import json
import math
import random
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files

import mujoco
import numpy as np
import pytest
import safetensors.torch
import torch
from two_species import bandit_return

from hwbed.core.errors import InputError
from hwbed.methods.eco_moe import Champion, Demo, Search, Task, Training, evolve, pretrain, walker
from hwbed.methods.eco_moe.controller import (
    FEATURES,
    LEVELS,
    Mixture,
    Networks,
    matched_width,
    routing_loss,
)
from hwbed.methods.eco_moe.demo import shaped, teach_gate
from hwbed.methods.eco_moe.episodes import run_episodes
from hwbed.methods.eco_moe.population import Population
from hwbed.methods.eco_moe.ppo import advantages
from hwbed.methods.eco_moe.robots import decoded
from hwbed.methods.eco_moe.search import Strategy, ranks
from hwbed.methods.eco_moe.streams import Streams
from hwbed.methods.eco_moe.study.sketches import sketch

SHORT = Task(steps=4)
TINY = {
    "task": SHORT,
    "search": Search(generations=2, population=6, elites=1, rounds=1, trials=1),
    "training": Training(width=8, updates=1, batch=8),
    "device": "cpu",
}
STAR = """<mujoco><option timestep="0.01" {option}/><worldbody>
<body pos="0 0 2"><freejoint/><geom size="0.1"/>{legs}</body></worldbody>
<actuator>{motors}</actuator></mujoco>"""


def star(legs, gear=0.2, option=""):
    """A robot in three dimensions with motors, and no floor."""
    limb = '<body euler="0 0 {}"><joint name="j{}" axis="0 1 0" damping="0.1"/>{}</body>'
    geom = '<geom type="capsule" size="0.02" fromto="0.1 0 0 0.3 0 -0.2"/>'
    return STAR.format(
        option=option,
        legs="".join(limb.format(360 * i / legs, i, geom) for i in range(legs)),
        motors="".join(f'<motor joint="j{i}" gear="{gear}"/>' for i in range(legs)),
    )


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def mixture(experts=4):
    made = Mixture(Networks(experts, FEATURES, 8, LEVELS, seeded()), 3, seeded())
    with torch.no_grad():
        for each in made.parameters():
            each.add_(0.3 * torch.randn(each.shape, generator=seeded(1)))
    return made


def population(kind="mixture", count=3):
    made = Population(kind, 8, SHORT, TINY["training"], None, Streams(0, "cpu"))
    made.replace([decoded(walker, z, SHORT) for z in np.random.default_rng(0).normal(size=(count, 8))])
    return made


STATES, LATENTS = torch.randn(6, 7, FEATURES, generator=seeded(2)), torch.randn(6, 3, generator=seeded(3))


@pytest.fixture(scope="module")
def expert():
    return pretrain(walker, np.zeros(8), rounds=1, episodes=2, task=Task(steps=10, bump_height_m=0.05))


def test_gate_weights_sum_to_one_and_a_zero_gate_is_even():
    policy = mixture()
    torch.testing.assert_close(policy.gate(LATENTS).sum(1), torch.ones(6))
    policy.gate_weight.data.zero_(), policy.gate_bias.data.zero_()
    assert (policy.gate(LATENTS) == 1 / 4).all()


@pytest.mark.parametrize("experts", [1, 4])
def test_the_policy_is_torchs_mixture_of_plain_networks(experts):
    policy, logits = mixture(experts), []
    for k in range(experts):
        x = STATES
        for layer, (w, b) in enumerate(zip(policy.experts.weights, policy.experts.biases, strict=True)):
            x = torch.nn.functional.linear(x.relu() if layer else x, w[k], b[k, :, 0])
        logits.append(x)
    gate = torch.nn.functional.linear(LATENTS, policy.gate_weight, policy.gate_bias)[:, None].expand(
        -1, 7, -1
    )
    law = torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(logits=gate),
        torch.distributions.Categorical(logits=torch.stack(logits, 2)),
    )
    expected = law.log_prob(torch.arange(LEVELS)[:, None, None]).exp()
    torch.testing.assert_close(policy(STATES, LATENTS), expected.transpose(0, 1))


def test_identical_experts_make_the_gate_irrelevant():
    policy = mixture()
    assert not torch.allclose(policy(STATES, LATENTS), policy(STATES, -LATENTS))
    for each in policy.experts.parameters():
        each.data[1:] = each.data[0]
    torch.testing.assert_close(policy(STATES, LATENTS), policy(STATES, -LATENTS))


def test_permuting_experts_with_gate_rows_changes_nothing():
    policy = mixture()
    before = policy(STATES, LATENTS)
    for each in policy.parameters():
        each.data = each.data[[2, 0, 3, 1]]
    torch.testing.assert_close(policy(STATES, LATENTS), before)


def test_an_unused_expert_has_no_gradient():
    policy = mixture()
    policy.gate_bias.data[2] = -math.inf
    policy(STATES, LATENTS)[:, 0].log().sum().backward()
    assert all(not each.grad[2].any() and each.grad[1].any() for each in policy.experts.parameters())


def test_the_routing_loss():
    for seed in range(20):
        assert (
            -math.sqrt(2)
            <= routing_loss((5 * torch.randn(6, 4, generator=seeded(seed))).softmax(1), LATENTS)
            < 0
        )
    alike = torch.full((6, 4), 0.25, requires_grad=True)
    loss = routing_loss(alike, LATENTS)
    loss.backward()
    assert loss == 0 and alike.grad.isfinite().all()
    assert routing_loss(torch.eye(2), LATENTS[:2]).item() == pytest.approx(-math.sqrt(2))
    # The pairs are 1, 3 and 2 apart, and only the last two are routed differently.
    loss = routing_loss(torch.eye(2)[[0, 0, 1]], torch.tensor([[0.0], [1.0], [3.0]]))
    assert loss.item() == pytest.approx(-math.sqrt(2) * 5 / 6)
    assert routing_loss(torch.eye(2), torch.ones(2, 3)) == 0 == routing_loss(torch.ones(1, 1), LATENTS[:1])


def test_the_single_controller_sees_the_latent_and_matches_the_parameters():
    def size(module):
        return sum(each.numel() for each in module.parameters())

    single, mixed = (
        Population(k, 8, SHORT, Training(), None, Streams(0, "cpu")) for k in ("single", "mixture")
    )
    assert 1 <= size(single.learner.policy.experts) / size(mixed.learner.policy) < 1.02
    assert single.learner.policy.experts.weights[0].shape[1:] == (matched_width(4, 32, 8), FEATURES + 8)


@pytest.mark.parametrize("kind", ["mixture", "single", "per-robot"])
def test_the_ratio_is_one_until_the_first_update(kind):
    robots = population(kind)
    robots.practise(1)
    learner, z = robots.learner, robots.learner.tensor(robots.latents)
    batch = next(learner.batches(robots.walk([1, 2]).experience, z, np.random.default_rng(0)))
    torch.testing.assert_close(learner.loss(batch, z)[1], torch.ones(3, 8))
    learner.step(batch, z)
    assert (learner.loss(batch, z)[1] - 1).abs().max() > 1e-3


def test_advantages_are_returns_that_stop_at_a_fall_and_go_on_at_the_time_limit():
    running = np.array([[1, 1], [1, 1], [1, 0], [1, 0]], bool)
    gains = advantages(np.ones((3, 2)), np.full((4, 2), 4.0), running, Training(discount=0.5, gae_lambda=1))
    assert gains[0].tolist() == [1 + 0.5 + 0.25 + 4 / 8 - 4, 1 + 0.5 - 4]


def test_policies_per_robot_share_nothing_and_elites_keep_theirs():
    def trained(factor):
        robots = population("per-robot")
        seen = robots.walk([0]).experience
        seen.rewards[:, 0] *= factor
        robots.learner.learn(seen, robots.latents, np.random.default_rng(0))
        return robots

    one, other = trained(1), trained(-1000)
    weights, others = (each.learner.policy.experts.weights[0] for each in (one, other))
    assert torch.equal(weights[1:], others[1:]) and not torch.equal(weights[0], others[0])
    one.replace([one.robots[2]])
    assert torch.equal(one.learner.policy.experts.weights[0][0], weights[2])


def test_the_two_species_bandit():
    assert bandit_return(4, Streams(0, "cpu"), rounds=50) >= 0.9
    assert bandit_return(1, Streams(0, "cpu"), rounds=3) == pytest.approx(0, abs=1e-6)


def test_ppo_teaches_a_body_to_walk():
    task = Task(steps=15)
    walks = [
        pretrain(walker, [-1, 1, 0, -2, 0, 0, 0, 0], rounds=rounds, task=task).walk().episodes
        for rounds in (1, 25)
    ]
    assert walks[1]["second_half_m"].mean() > walks[0]["second_half_m"].mean() + 0.15


def test_the_walker_varies_its_limbs():
    latents = [[legs, 0, 0, shin, 0, 0, 0, 0] for shin in (-2, 2) for legs in (-6, 0, 6)]
    assert [mujoco.MjModel.from_xml_string(walker(z)).nu for z in latents] == [2, 3, 4, 4, 6, 8]


def test_distance_is_that_of_plain_mujoco_under_the_same_actions(expert):
    body = decoded(walker, expert.latent, expert.task).body
    walked = run_episodes(expert.controller, [body], expert.latent[None], expert.task, [3], watch=True)
    model = mujoco.MjModel.from_xml_string(expert.mjcf)
    data = mujoco.MjData(model)
    data.qpos[:], rng = walked.qpos[0, 0], np.random.default_rng([3, 0])
    rng.uniform()
    data.qvel[:] = 0.1 * rng.standard_normal(model.nv)
    mujoco.mj_forward(model, data)
    start = data.subtree_com[1, 0]
    for actions in walked.experience.actions[:, 0, 0]:
        data.ctrl[:] = np.linspace(-0.6, 0.6, 5)[actions]
        mujoco.mj_step(model, data, 5)
    assert walked.experience.running.all() and model.ngeom > 50  # the logs
    assert walked.progress_m[-1, 0, 0] == pytest.approx(data.subtree_com[1, 0] - start, abs=1e-6)


def test_a_robot_walks_the_same_beside_a_larger_one(expert):
    small, large = (decoded(lambda z, n=n: star(n), np.zeros(8), SHORT).body for n in (3, 12))
    alone = run_episodes(expert.controller, [small], np.zeros((1, 8)), SHORT, [5])
    beside = run_episodes(expert.controller, [large, small], np.zeros((2, 8)), SHORT, [4, 5])
    assert alone.progress_m[:, 0, 0].tolist() == beside.progress_m[:, 1, 1].tolist()
    assert alone.experience.features[0, 0, 0, 0, 10] / 2 < 0.3  # Its MJCF has it 2 m up.


def test_a_fall_ends_the_episode_and_earns_nothing_more(expert):
    task = Task(steps=10, max_tilt_degrees=1)
    walks = Champion(expert.mjcf, expert.latent, task, expert.controller).walk().episodes
    assert walks["fell"].all() and not walks["second_half_m"].any()


def test_toppling_forwards_earns_no_fitness():
    pushed = star(2, option='gravity="5 0 -9"')
    run = evolve(lambda z: pushed, 2, **TINY | {"task": Task(steps=10, max_tilt_degrees=5)})
    assert (run.fresh["fell"] == 1).all() and (run.fresh["distance_m"] > 0).all()
    assert (run.robots["fitness_m"] <= 0).all()


def test_mujocos_own_warning_marks_a_simulation_unstable(expert):
    task = Task(steps=2, max_speed_m_s=1e30)
    walks = (
        Champion(
            decoded(lambda z: star(2, gear=1e12), np.zeros(2), task).body.mjcf,
            expert.latent,
            task,
            expert.controller,
        )
        .walk([0, 1])
        .episodes
    )
    assert walks["unstable"].all() and not walks["distance_m"].any()


def test_a_finer_time_step_covers_the_same_time(expert):
    floating = star(2, option='gravity="1 0 0"')  # It drifts ½ t² along x, from a speed of about 0.1.
    task = Task(steps=10, max_tilt_degrees=180)
    champion = Champion(
        decoded(lambda z: floating, np.zeros(2), task).body.mjcf, expert.latent, task, expert.controller
    )
    coarse, fine = (champion.walk([0], refine=refine).episodes["distance_m"][0] for refine in (1, 4))
    assert coarse != fine and fine == pytest.approx(coarse, abs=0.05) and fine == pytest.approx(0.5, abs=0.3)


def test_a_sketch_has_the_capsules_ends():
    strokes = sketch(decoded(lambda z: star(1), np.zeros(2), SHORT).body)
    assert strokes["radius"].tolist() == [0.1, 0.02] and strokes["piece"].tolist() == ["root", "limb"]
    leg = strokes.iloc[1]
    assert sorted([(leg.x0, leg.z0), (leg.x1, leg.z1)]) == [(0.1, 0.22), (0.3, 0.02)]


def test_cma_climbs_and_failures_rank_last():
    assert ranks([-5, math.nan, 2, 0]).tolist() == [2, 3, 0, 1]
    strategy = Strategy(np.zeros(2), 8, np.random.default_rng(0))
    for _ in range(25):
        strategy.tell([math.nan if x < 0 else -abs(x - 2) - abs(y + 1) for x, y in strategy.ask()])
    assert strategy.mean == pytest.approx([2, -1], abs=0.05)


def test_bad_robots_are_counted_and_no_file_or_global_stream_is_touched(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    designs = iter([None, star(3), star(2, gear=1e12), "<mujoco/>", star(5), ZeroDivisionError] * 2)

    def decoder(z):
        design = next(designs)
        return 1 / 0 if design is ZeroDivisionError else design

    def streams():
        return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()  # noqa: NPY002

    before, handler = streams(), mujoco.get_mju_user_warning()
    robots = evolve(decoder, 300, **TINY).robots
    assert streams() == before and mujoco.get_mju_user_warning() is handler
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")
    assert robots["status"].tolist() == ["invalid", "ok", "unstable", "invalid", "ok", "invalid"] * 2 + ["ok"]
    assert robots["actuators"].iloc[-1] in (3, 5) and "ZeroDivisionError" in robots["fault"][5]


def test_a_generation_with_no_valid_body_does_not_end_the_run():
    designs = iter([star(3)] * 6)
    run = evolve(
        lambda z: next(designs, None), 2, **TINY | {"search": Search(generations=2, population=6, elites=0)}
    )
    assert run.fresh["distance_m"].isna().tolist() == [False, True, False, False, False]


@pytest.mark.parametrize(
    ("mjcf", "cause"),
    [
        (None, "returned NoneType"),
        ("robot.xml", "not XML"),
        ("<robot/>", "starts with <mujoco>"),
        (star(2).replace("capsule", "banana"), "MuJoCo refuses it"),
        (star(0), "no actuators"),
        (star(2).replace("<freejoint/>", ""), "cannot move along x and z"),
        (star(2).replace("0.01", "0.03"), "does not divide"),
        (star(2, gear=1e12), "every simulation of the first generation is unstable"),
    ],
)
def test_a_decoder_that_never_works_is_refused(mjcf, cause):
    with pytest.raises(InputError, match=cause):
        evolve(lambda z: mjcf, 2, **TINY)


def test_runs_of_one_seed_repeat_and_share_their_first_bodies():
    one, again, fixed = (evolve(walker, 8, **TINY, fixed_bodies=f) for f in (False, False, True))
    assert one.robots.equals(again.robots) and one.fresh.equals(again.fresh)
    evolved, kept = (run.robots.filter(regex="^z_").to_numpy() for run in (one, fixed))
    assert (
        (kept[:6] == evolved[:6]).all() and (kept[6:] == kept[:6]).all() and (evolved[6:12] != kept[6:]).all()
    )


def test_a_frozen_expert_stays_bit_identical_and_its_weight_shapes_fitness(expert):
    run = evolve(walker, 8, demo=Demo(np.full(8, 2.0), expert, bonus=3), **TINY)
    pairs = zip(
        run.champion.controller.frozen.parameters(), expert.controller.experts.parameters(), strict=True
    )
    assert all(torch.equal(*pair) for pair in pairs) and run.champion.routing().shape == (1, 4)
    robots = run.robots.query("fitness_m > 0")
    assert robots["shaped_fitness"].tolist() == pytest.approx(
        list(robots["fitness_m"] * (1 + 3 * robots["w_0"]))
    )
    assert run.robots.filter(regex="^z_")[:6].to_numpy().mean() == pytest.approx(2, abs=0.5)
    assert shaped(np.array([2.0, -2.0]), np.full(2, 0.5), 0).tolist() == [2, -2]
    assert shaped(np.array([2.0, -2.0]), np.full(2, 0.5), 1).tolist() == [3, -2]


def test_the_taught_gate_favours_the_frozen_expert_near_the_demo_alone():
    policy, demo = mixture(), np.array([2.0, -1.0, 1.0])
    teach_gate(policy, demo, seeded())
    near, origin, far = policy.gate(torch.tensor(np.outer([1, 0, -1], demo)).float())[:, 0]
    assert near > 0.7 and origin < 0.4 and far < 0.05


def test_bad_demos_are_refused(expert):
    for latent, cause in (([0, math.nan], "NaN"), ([], "one row"), ([[0, 0]], "one row"), ([0, 7], "±6")):
        with pytest.raises(InputError, match=cause):
            Demo(latent)
    with pytest.raises(InputError, match="has 2 numbers, and the decoder takes 8"):
        evolve(walker, 8, demo=Demo([0, 0]), **TINY)
    with pytest.raises(InputError, match="needs a mixture"):
        evolve(walker, 8, controller="single", demo=Demo(np.zeros(8), expert), **TINY)
    with pytest.raises(InputError, match="cannot be an expert"):
        Demo(np.zeros(8), population("single").champion(0))


def test_a_champion_repeats_its_walk_in_a_fresh_process(expert, tmp_path):
    expert.save(tmp_path / "best.safetensors")
    assert (tmp_path / "best.xml").read_text() == expert.mjcf
    code = (
        "from hwbed.methods.eco_moe import Champion\n"
        "print(Champion.load('best.safetensors').walk([7]).qpos.tolist())"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(done.stdout) == expert.walk([7]).qpos.tolist() != expert.walk([8]).qpos.tolist()


def test_bad_champion_files_are_refused(expert, tmp_path):
    path, tensors = tmp_path / "bad.safetensors", expert.controller.state_dict()
    header = {"format_version": 1, "mjcf": expert.mjcf, "latent": [0] * 8, "task": {}}

    def saved(tensors=tensors, **changes):
        return safetensors.torch.save(tensors, {"hwbed.eco_moe": json.dumps(header | changes)})

    for content, cause in (
        (b"", "not a champion's"),
        (expert.to_bytes()[:-9], "not a champion's"),
        (safetensors.torch.save(tensors), "not a champion's"),
        (saved(format_version=2, new=1), "reads format version 1, not 2"),
        (saved(latent=[0, 0]), "not a controller's tensors"),
        (saved({"x": torch.ones(1)}), "not a controller's tensors"),
        (saved(tensors | {"gate_bias": torch.tensor([math.nan])}), "gate_bias holds NaN"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=rf"bad\.safetensors.*{cause}"):
            Champion.load(path)
    with pytest.raises(InputError, match="cannot read"):
        Champion.load(tmp_path / "absent.safetensors")
    with pytest.raises(InputError, match="cannot write"):
        expert.save(tmp_path / "absent/best.safetensors")


def test_saving_replaces_only_a_champions_own_xml(expert, tmp_path):
    path, other = tmp_path / "robot.safetensors", replace(expert, mjcf=expert.mjcf + "<!-- other -->")
    expert.save(path)
    other.save(path)
    assert path.with_suffix(".xml").read_text() == other.mjcf
    path.with_suffix(".xml").write_text("<mujoco>my template</mujoco>")
    with pytest.raises(InputError, match="not a saved champion's"):
        expert.save(path)
    assert "template" in path.with_suffix(".xml").read_text() and Champion.load(path).mjcf == other.mjcf


def test_plans_of_the_wrong_kind_are_named(expert):
    with pytest.raises(InputError, match=r"task must be an eco_moe\.Task"):
        evolve(walker, 8, task={"steps": 2})
    with pytest.raises(InputError, match=r"demo must be an eco_moe\.Demo"):
        evolve(walker, 8, demo=expert)


def test_a_body_drawn_outside_its_joint_ranges_starts_inside_them_and_is_not_thrown(tmp_path):
    ant = (files("gymnasium") / "envs/mujoco/assets/ant.xml").read_text().replace('gear="150"', 'gear="0"')
    evolve(lambda z: ant, 2, **TINY).champion.save(tmp_path / "ant.safetensors")
    champion = Champion.load(tmp_path / "ant.safetensors")
    qpos = champion.walk([0]).qpos[0]
    assert np.degrees(qpos[0, 8::2]) == pytest.approx([30, -30, -30, 30])
    assert qpos[:, 2].max() < qpos[0, 2] + 0.05
    # A champion whose MJCF has no such keyframe was trained from the pose as drawn, and keeps it.
    assert not replace(champion, mjcf=ant).walk([0]).qpos[0, 0, 7:].any()
