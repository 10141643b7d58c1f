import pytest
from engine_cases import POLICIES, one_second_steps

from hwbed import sim


@pytest.fixture(params=["numba", "simpy"])
def serve(request):
    """Run on each backend: the `server` that is given, or else one whose steps take a second."""

    def run(traffic, policy=POLICIES["default"], *, server=None, fleet=None, **engine):
        server = server or one_second_steps(**engine)
        served = sim.simulate(server, traffic, policy, fleet=fleet, backend=request.param)
        assert all(served.invariants().values()), served.invariants()
        return served

    return run


@pytest.fixture
def prompts(serve):
    """Steps take a second, and a block or an id is four tokens."""

    def run(inputs, outputs, arrival_s, ids, **server):
        traffic = sim.Traffic(
            inputs, outputs, arrival_s=arrival_s, prefixes=sim.Prefixes(ids, tokens_per_id=4)
        )
        return serve(traffic, **{"block_size": 4, "enable_prefix_caching": True} | server)

    return run
