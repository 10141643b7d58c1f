"""Carries requests from the replicas that prefill them to those that decode them.

Each prefill replica sends one prompt's KV at a time, in order of finishing, with every GPU sending its own
share. Nothing flows back, so the two pools can be simulated one after the other.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.sim.deployment import Deployment
from hwbed.sim.engine.fleet import Fleet
from hwbed.sim.engine.records import Records, Requests, Times, replica_of_each
from hwbed.sim.traffic.requests import LATEST_S


class Handover(NamedTuple):
    prefills: Records
    received_ns: Times
    order: NDArray[np.int64]
    """The requests, by the time that their KV is received."""

    def arriving(self, requests: Requests) -> Requests:
        lengths = requests.input_tokens[self.order], requests.output_tokens[self.order]
        return Requests(*lengths, self.received_ns[self.order], requests.concurrency)

    def as_sent(self, decodes: Records) -> Records:
        """Return the decode pool's records in the clients' order, with the clients' clock."""
        back, prefills = np.argsort(self.order), self.prefills
        return decodes._replace(
            sent_ns=prefills.sent_ns,
            first_token_ns=decodes.first_token_ns[back],
            finished_ns=decodes.finished_ns[back],
            preemptions=decodes.preemptions[back] + prefills.preemptions,
            cached_tokens=prefills.cached_tokens,
            replica=decodes.replica[back] if len(decodes.replica) else decodes.replica,
        )


def hand_over(deployment: Deployment, fleet: Fleet, requests: Requests, prefills: Records) -> Handover:
    placement, layers, link = deployment.placement, deployment.cost.layers, deployment.gpu.link
    gb_s = fleet.transfer_gb_s or (link.bandwidth_gb_s if link else 0)
    tokens = requests.input_tokens.astype(np.int64)
    keys = layers.full * tokens + layers.sliding * np.minimum(tokens, layers.window)
    sending_ns = np.ceil(keys * deployment.model.key_bytes(placement.tensor, placement.kv_bytes) / gb_s)
    if sending_ns.sum() > LATEST_S * 1e9:
        raise InputError("sending the KV would take over 30 years. Check the link's units.")
    sender = replica_of_each(prefills)
    queues = np.lexsort((prefills.finished_ns, sender))
    received_ns = np.empty(len(tokens), np.int64)
    for queue in np.split(queues, np.flatnonzero(np.diff(sender[queues])) + 1):
        own_ns = sending_ns[queue].astype(np.int64)
        busy_ns = np.cumsum(own_ns)  # Lindley's recursion, unrolled:
        received_ns[queue] = busy_ns + np.maximum.accumulate(prefills.finished_ns[queue] - busy_ns + own_ns)
    return Handover(prefills, received_ns, np.argsort(received_ns, kind="stable"))
