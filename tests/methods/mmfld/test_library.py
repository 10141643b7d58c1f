"""The `mmfld` library, against closed forms, scipy's samplers and autograd."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, optimize, stats

from hwbed import InputError
from hwbed.methods import mmfld
from hwbed.methods.mmfld import Ball, Box, Simplex, Spectraplex
from hwbed.methods.mmfld.domain import gaussians
from hwbed.methods.mmfld.study import problems

SCHEMES = ("stable", "euler", "projected")
BALL, BOX = Ball(3, radius=2, center=[1, -2, 0]), Box([0, -1], [1, 3])
DOMAINS = [Simplex(3), BALL, BOX, Spectraplex(3)]
each_domain = pytest.mark.parametrize("domain", DOMAINS, ids=repr)


def flat(x):
    return 0 * x.sum()


def run(functional, domain, particles=8, **options):
    usual = {"temperature": 1, "step_size": 0.01, "steps": 3, "trace_every": 1000}
    options = usual | {"generator": torch.Generator().manual_seed(0)} | options
    return mmfld.minimize(functional, domain, particles, **options)


def assert_law(values, reference):
    """At the 0.1% level. The reference is a distribution function or a sample."""
    assert stats.kstest(np.asarray(values), reference, method="asymp").pvalue > 1e-3


def wishart(freedom, count):
    draws = stats.wishart(freedom, np.eye(3)).rvs(count, random_state=0)
    return draws / np.trace(draws, axis1=1, axis2=2)[:, None, None]


def test_the_exact_solution_on_the_simplex():
    law = problems.simplex().solve()
    np.testing.assert_allclose(law.mean, [0.438770, 0.326718, 0.234512], atol=1e-6)
    assert law.value == pytest.approx(0.00839585, abs=1e-8)
    tilt = 2 * (law.mean - problems.TARGET) / 0.1

    def mass(least):
        def density(b, a):
            return math.exp(-tilt @ [a, b, 1 - a - b])

        return integrate.dblquad(density, least, 1 - 2 * least, least, lambda a: 1 - least - a)[0]

    assert law.near_boundary == pytest.approx(1 - mass(1e-3) / mass(0), rel=1e-6)
    entropy = -tilt @ law.mean - math.log(mass(0))
    assert (entropy, law.value + 0.1 * entropy) == pytest.approx((0.820917, 0.0904876), abs=1e-6)


def test_quadrature_with_the_barrier_alone_is_dirichlet():
    law = problems.simplex_law(np.full(3, 1 / 3), 0.1, 0.05)
    np.testing.assert_allclose(law.below[0], stats.beta(1.5, 3).cdf(law.levels[0]), atol=1e-5)
    right, wrong = (stats.dirichlet([a] * 3).rvs(5000, random_state=0) for a in (1.5, 1))
    assert law.distance(right, right.min(1)) < 0.03 < 0.1 < law.distance(wrong, wrong.min(1))


def test_weighted_draws_on_the_box_find_the_truncated_gaussians():
    problem = problems.box()

    def mean_given(mean, target, low, high):
        center, spread = (target - mean) / 0.25, math.sqrt(0.1 / 0.25)
        return stats.truncnorm.mean((low - center) / spread, (high - center) / spread, center, spread)

    for found, *given in zip(problem.solve().mean, problem.target, [0, -1], [1, 2], strict=True):
        exact = optimize.brentq(lambda m, given=given: mean_given(m, *given) - m, 0.3, 1.6, xtol=1e-5)
        assert found == pytest.approx(exact, abs=0.002)


def test_the_stable_step_finds_the_papers_minimiser():
    problem = problems.simplex()
    x = run(problem.functional("cpu"), problem.domain, 4000, temperature=0.1, step_size=0.1, steps=80)
    assert problem.distance(x.particles) < 0.035  # Uniform particles are at 0.19.


@pytest.mark.parametrize(
    ("domain", "rate", "start", "limit"),
    [
        (Simplex(3), 3, [0.8, 0.1, 0.1], 1 / 3),
        (Spectraplex(2), 3, [[0.8, 0.1], [0.1, 0.2]], 1 / 2),
        (Ball(2), 1.5, [0.8, 0.1], 0),
    ],
)
def test_a_free_mean_decays_at_its_exact_rate(domain, rate, start, limit):
    x = run(flat, domain, [start] * 3000, temperature=0.1, step_size=0.1, steps=20).particles
    exact = limit + (0.8 - limit) * math.exp(-0.2 * rate)  # 0.58945 on the simplex
    assert x.flatten(1)[:, 0].mean() == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize("steps", [0, 6])
def test_the_start_is_uniform_and_a_huge_stable_step_keeps_it(steps):
    x, u, box, matrices = (run(flat, each, 2000, step_size=0.5, steps=steps).particles for each in DOMAINS)
    assert_law(x[:, 0], stats.beta(1, 2).cdf)
    assert_law(((u - torch.tensor([1, -2, 0])) / 2).norm(dim=1) ** 3, stats.uniform.cdf)
    assert_law(box[:, 1], stats.uniform(-1, 4).cdf)
    assert_law(Spectraplex(3).margin(matrices), np.linalg.eigvalsh(wishart(4, 2000))[:, 0])


def test_a_wishart_of_four_degrees_is_the_flat_law():
    rng = np.random.default_rng(0)
    upper = np.triu(rng.uniform(-0.5, 0.5, (20_000, 3, 3)), 1)
    cube = upper + upper.transpose(0, 2, 1) + rng.dirichlet([1, 1, 1], 20_000)[:, None] * np.eye(3)
    least = np.linalg.eigvalsh(cube)[:, 0]
    assert_law(least[least > 0], np.linalg.eigvalsh(wishart(4, 2000))[:, 0])
    assert stats.kstest(least[least > 0], np.linalg.eigvalsh(wishart(5, 2000))[:, 0]).pvalue < 1e-6


def test_barriers_give_dirichlet_and_wishart_laws():
    x = run(lambda x: -0.2 * x.log().sum(1).mean(), Simplex(3), 4000, step_size=0.01, steps=80).particles
    assert_law(x[:, 0], stats.beta(1.2, 2.4).cdf)
    x = run(lambda x: -x.logdet().mean(), Spectraplex(3), 400, step_size=0.004, steps=60).particles
    assert_law(Spectraplex(3).margin(x), np.linalg.eigvalsh(wishart(6, 2000))[:, 0])


@pytest.mark.parametrize("scheme", ["stable", "euler"])
def test_gaussians_are_truncated_by_the_box_and_the_ball(scheme):
    options = {"scheme": scheme, "step_size": 0.03, "steps": 120}
    x = run(lambda x: 2 * (x - 0.1).square().sum(1).mean(), BOX, 1000, **options).particles
    for values, low, high in zip(x.T, [0, -1], [1, 3], strict=True):
        assert_law(values, stats.truncnorm((low - 0.1) / 0.5, (high - 0.1) / 0.5, 0.1, 0.5).cdf)
    x = run(lambda x: x.square().sum(1).mean() / 2, Ball(2, radius=2, center=[1, 0]), 1000, **options)
    draws = np.random.default_rng(0).standard_normal((4000, 2))
    kept = draws[np.linalg.norm(draws - [1, 0], axis=1) < 2]
    for values, reference in zip(x.particles.T, kept.T, strict=True):
        assert_law(values, reference)


def entropy_of_matrix(x):
    values = torch.linalg.eigvalsh((x + x.T) / 2)
    return (values * values.log() - values).sum()


@pytest.mark.parametrize(
    ("domain", "mirror_map"),
    [
        (Simplex(3), lambda x: (x * x.log() - x).sum()),
        (BALL, lambda x: -(1 - (x - torch.tensor([1, -2, 0])).square().sum() / 4).log()),
        (BOX, lambda x: -((x - torch.tensor([0, -1])) * (torch.tensor([1, 3]) - x)).log().sum()),
        (Spectraplex(3), entropy_of_matrix),
    ],
)
def test_the_mirror_and_its_noise_against_autograd(domain, mirror_map):
    point = run(flat, domain, 1, steps=0).particles[0]
    size, basis = point.numel(), iter(torch.eye(12, dtype=torch.float64).T)

    def normal(shape):
        """Each particle gets one unit vector, so the sum of the noises' squares is the covariance."""
        return torch.stack([next(basis) for _ in range(math.prod(shape[1:]))], 1).reshape(shape)

    y, noise = domain._mirror(point.expand(12, *domain.shape), normal)
    hessian = torch.autograd.functional.hessian(mirror_map, point).reshape(size, size)
    torch.testing.assert_close(y[0], torch.autograd.functional.jacobian(mirror_map, point))
    torch.testing.assert_close(noise.flatten(1).T @ noise.flatten(1), hessian)
    torch.testing.assert_close(domain._unmirror(y)[0], point)


def test_equal_eigenvalues_have_the_limit_of_the_hessian():
    center = torch.eye(2, dtype=torch.float64)[None] / 2
    noise = Spectraplex(2)._mirror(center, lambda shape: torch.ones(shape, dtype=torch.float64))[1]
    assert noise.square().sum() == pytest.approx(4 * 2)


@each_domain
def test_a_projection_is_the_nearest_point(domain):
    inside = run(flat, domain, 300, steps=0).particles
    outside = inside[:20] + 2 * gaussians(torch.Generator().manual_seed(1))(inside[:20].shape)
    nearest = domain._project(outside)
    assert domain.contains(domain._inset(nearest)).all()
    angles = (outside - nearest).flatten(1)[:, None] * (inside - nearest[:, None]).flatten(2)
    assert angles.sum(2).max() < 1e-12


@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_step_by_hand(scheme):
    x, slope = np.array([[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]]), np.array([1.0, 0, -1])
    normal = gaussians(torch.Generator().manual_seed(0))
    first, second = (normal(x.shape).numpy() for _ in range(2))
    drifted = x * np.exp(-0.01 * slope)
    noisy = x - 0.01 * slope + math.sqrt(0.002) * first
    z = {
        "stable": (np.sqrt(drifted / drifted.sum(1)[:, None]) + 0.0005**0.5 * first) ** 2
        + 0.0005 * second**2,
        "euler": drifted * np.exp(np.sqrt(0.002 / x) * first),
        "projected": noisy - noisy.mean(1)[:, None] + 1 / 3,
    }[scheme]
    found = run(
        lambda x: x.mean(0) @ torch.tensor(slope), Simplex(3), x, scheme=scheme, temperature=0.1, steps=1
    )
    np.testing.assert_allclose(found.particles, z / z.sum(1)[:, None], atol=1e-11)


@pytest.mark.filterwarnings("ignore::hwbed.methods.mmfld.StepWarning")
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("domain", [*DOMAINS, Box(1e6, 1e6 + 1), Ball(2, radius=1e-9)], ids=repr)
def test_a_violent_force_cannot_push_a_particle_out(domain, scheme):
    x = run(lambda x: 1e30 * x.flatten(1)[:, 0].mean(), domain, 50, scheme=scheme, steps=4).particles
    assert domain.margin(x).min() > 0


@each_domain
def test_without_the_inset_the_check_fails(domain, monkeypatch):
    monkeypatch.setattr(type(domain), "_inset", lambda self, x: x)
    with pytest.raises(mmfld.RunStopped, match="would leave") as stop:
        run(lambda x: 1e30 * x.flatten(1)[:, 0].mean(), domain, 50, scheme="euler")
    assert domain.contains(stop.value.run.particles).all()


@pytest.mark.parametrize(
    ("domain", "points"),
    [
        (Simplex(2), [[1, 0], [0.6, 0.6], [math.nan, 0.5]]),
        (Ball(2), [[1, 1e-9], [0.8, 0.8], [math.nan, 0]]),
        (BOX, [[0, 1], [0.5, 3], [0.5, math.nan]]),
        (Spectraplex(2), [[[1, 0], [0, 0]], [[0.5, 0.6], [0.6, 0.5]], [[0.5, 0.1], [0, 0.5]], np.eye(2)]),
    ],
)
def test_what_is_not_inside(domain, points):
    assert not domain.contains(torch.tensor(np.array(points, dtype=float))).any()


@pytest.mark.parametrize("domain", [Simplex(3), Spectraplex(2)], ids=repr)
def test_the_euler_step_warns_when_it_traps(domain):
    with pytest.warns(mmfld.StepWarning, match="scheme='stable'"):
        found = run(flat, domain, 100, scheme="euler", steps=20, step_size=0.03)
    assert found.trace["on_boundary"].iloc[-1] > 0.1


@each_domain
def test_going_on_equals_one_long_run(domain):
    weight = torch.ones((), dtype=torch.float64, requires_grad=True)

    def functional(x):
        return weight * x.mean(0).square().sum()

    state, generator = torch.get_rng_state(), torch.Generator().manual_seed(0)
    half = run(functional, domain, generator=generator).particles
    kept = half.clone()
    with torch.no_grad():
        rest = run(functional, domain, half, generator=generator)
    whole = run(functional, domain, steps=6, trace_every=4, observe=lambda x: {"sum": x.zero_().sum()})
    assert torch.equal(rest.particles, whole.particles) and torch.equal(half, kept)
    assert whole.trace["step"].tolist() == [0, 4, 6] and not whole.trace["sum"].any()
    assert whole.trace["value"].iloc[-1] == functional(whole.particles).item()
    assert weight.grad is None and torch.equal(state, torch.get_rng_state())


@each_domain
def test_steps_make_no_tensor_on_another_device(domain):
    x = torch.empty(4, *domain.shape, dtype=torch.float64, device="meta")

    def normal(shape):
        return x.new_empty(shape)

    for moved in (domain._stable_step(x, x, 0.1, normal), domain._unmirror(sum(domain._mirror(x, normal)))):
        assert domain.contains(domain._inset(domain._project(moved))).device.type == "meta"


def test_starts_on_the_boundary_or_in_float32_are_moved_inside():
    for start in (torch.eye(3), torch.tensor([[0.1, 0.2, 0.7]]), pd.DataFrame([[0, 0.5, 0.5]])):
        x = run(flat, Simplex(3), start, steps=0).particles
        assert Simplex(3).contains(x).all() and np.allclose(x, start, atol=1e-7)


@pytest.mark.parametrize("fault", [lambda x: x.sum() * math.nan, lambda x: 1 / 0])
def test_a_fault_in_the_functional_keeps_the_last_good_particles(fault):
    calls = iter([flat] * 6 + [fault])
    with pytest.raises(mmfld.RunStopped, match=r"after 5 steps.*(nan|ZeroDivisionError)") as stop:
        run(lambda x: next(calls)(x), BOX, steps=9)
    assert torch.equal(stop.value.run.particles, run(flat, BOX, steps=5).particles)
    assert stop.value.run.trace["step"].tolist() == [0, 5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run(lambda x: x.sum(1), BOX), "one number"),
        (lambda: run(lambda x: x.sum().item(), BOX), "got a float"),
        (lambda: run(lambda x: x.detach().sum(), BOX), "no gradient"),
        (lambda: run(lambda x: (0 * x).sqrt().sum(), BOX), "gradient is NaN"),
        (lambda: run(lambda x: (x @ torch.ones(2)).sum(), BOX), "are float64"),
        (lambda: run(flat, "simplex"), "domain must be"),
        (lambda: run(flat, BOX, 0), "particles must be a whole number"),
        (lambda: run(flat, BOX, [[0.5, 0], [0.5, 4]]), "particle 1 is outside"),
        (lambda: run(flat, BOX, [0.5, 0]), r"shape \[N, 2\]"),
        (lambda: run(flat, BOX, [[0.5, math.nan]]), "NaN"),
        (lambda: run(flat, BOX, []), "empty"),
        (lambda: run(flat, BOX, [[0.5, 1j]]), "not complex"),
        (lambda: run(flat, BOX, scheme="eular"), "Did you mean 'euler'"),
        (lambda: run(flat, BOX, step_size=0), "step_size"),
        (lambda: run(flat, BOX, generator=0), "generator"),
        (lambda: Box([0, 1], [1, 1]), "coordinate 1"),
        (lambda: Box([0, 0], [1, 1, 1]), "one length"),
        (lambda: Box(0, math.inf), "infinity"),
        (lambda: Ball(2, center=1e12), "Shift"),
        (lambda: Ball(2, center=[0, 0, 0]), "center"),
        (lambda: Simplex(1), "at least 2"),
        (lambda: mmfld.TwoLayerNetwork([[0], [1]], [0, 0]), "two or more classes"),
        (lambda: mmfld.TwoLayerNetwork([[0], [1]], [0, None]), "missing"),
        (lambda: mmfld.TwoLayerNetwork([[0], [1]], [0]), "one a row"),
        (lambda: mmfld.TwoLayerNetwork([[1], [1]], [0, 1]), "constant"),
        (lambda: mmfld.TwoLayerNetwork([["a"], ["b"]], [0, 1]), "must be numbers"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_network_learns_xor_at_any_scale():
    rng = np.random.default_rng(0)
    corners = rng.choice([-1, 1], (200, 2))
    features = pd.DataFrame((corners + 0.3 * rng.normal(size=(200, 2))) * [1e6, 1e-3] + 5).assign(same=7)
    labels = np.where(corners.prod(1) > 0, "even", "odd")
    network = mmfld.TwoLayerNetwork(features[:100], list(labels[:100]))
    neurons = run(network, network.domain, 64, temperature=0.001, step_size=0.3, steps=30).particles
    assert (network.predict(neurons, features[100:]) == labels[100:]).mean() > 0.95
    with pytest.raises(InputError, match="in order"):
        network.predict(neurons, features.iloc[:, ::-1])


def test_steps_that_overshoot_in_a_wide_box_warn():
    """The target is N(3, 1). A mirror step in a box is as large as step_size times the radius squared."""

    def spread(step_size, **more):
        options = {"temperature": 0.1, "steps": 100, "generator": torch.Generator().manual_seed(0)} | more
        start, box = torch.full((1000, 1), 3.0), mmfld.Box([-50], [50])
        run = mmfld.minimize(
            lambda x: 0.05 * (x - 3).square().mean(), box, start, step_size=step_size, **options
        )
        return float(run.particles.std())

    with pytest.warns(mmfld.StepWarning, match="overshoot"):
        assert spread(0.03) > 10
    assert spread(0.0005) == pytest.approx(1, abs=0.1)
    with pytest.raises(InputError, match="'value', which the trace already has"):
        spread(0.0005, observe=lambda x: {"value": 1})
