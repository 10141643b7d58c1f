"""A turn waits for the last answer, and then reuses it as a prefix."""

from engine_cases import hits, times

from hwbed import sim

CACHE = {"enable_prefix_caching": True, "block_size": 4}


def test_a_turn_is_sent_after_the_answer_and_the_thinking(serve):
    traffic = sim.Traffic([6, 1, 12, 20], [3, 1, 2, 1], conversation=[0, 1, 0, 0], think_s=[0, 0, 2.5, 4])
    run = serve(traffic)
    assert times(run, "sent") == [0, 0, 5.5, 11.5]
    assert times(run, "finished") == [3, 1, 7.5, 12.5]


def test_a_turn_finds_the_last_prompt_and_answer_but_for_its_last_token(serve):
    # The answers end at 13 and 24 tokens, of which 12 and 23 have KV.
    run = serve(sim.Traffic([6, 16, 30], [7, 8, 1], conversation=[0] * 3), **CACHE)
    assert hits(run) == [0, 12, 20]


def test_other_conversations_evict_one_that_thinks(serve):
    traffic = sim.Traffic([8, 12, 14], [5, 1, 1], arrival_s=[0, 10, 10], conversation=[0, 1, 0], think_s=20)
    assert hits(serve(traffic, kv_cache_tokens=28, **CACHE)) == [0, 0, 12]
    assert hits(serve(traffic, kv_cache_tokens=20, **CACHE)) == [0, 0, 4]


def test_concurrency_counts_conversations_while_they_think(serve):
    traffic = sim.Traffic([1, 1, 4], 2, conversation=[0, 1, 0], think_s=5, concurrency=1)
    assert times(serve(traffic), "sent") == [0, 9, 7]


def test_a_turn_hits_only_on_the_replica_that_answered(serve):
    traffic = sim.Traffic([8, 12], [1, 1], conversation=[0, 0])
    assert hits(serve(traffic, fleet=sim.Fleet(2, router="round-robin"), **CACHE)) == [0, 0]
    assert hits(serve(traffic, fleet=sim.Fleet(2, router="prefix-aware"), **CACHE)) == [0, 8]
