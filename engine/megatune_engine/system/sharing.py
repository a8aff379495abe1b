"""Dividing a host's memory and cores among the workers on it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from megatune_engine.system.machine import Machine


class Share(NamedTuple):
    machine: Machine  # with only this worker's memory and cores
    workers: int  # on its host, itself included


def share_host(own: Machine, others: Sequence[Machine]) -> Share:
    """Each limit is divided among the workers under it. Those with no `host_share` split what the rest leave."""
    neighbours = [other for other in others if own.memory_limits.keys() & other.memory_limits.keys()]

    def least(limits_of: Callable[[Machine], dict[str, int]], whole: int) -> int:
        shares = []
        for name in limits_of(own):
            under = [each for each in (own, *neighbours) if name in limits_of(each)]
            # A worker that started while another was training saw less than there is.
            size = max(limits_of(each)[name] for each in under)
            taken = [each.host_share for each in under if each.host_share]
            fraction = own.host_share or max(0.0, 1 - sum(taken)) / (len(under) - len(taken))
            shares.append(max(1, math.floor(size * fraction)))
        return min(shares, default=whole)

    host_bytes = least(lambda machine: machine.memory_limits, own.host_bytes)
    cores = least(lambda machine: machine.core_limits, own.cores)
    return Share(replace(own, host_bytes=host_bytes).within(host_bytes, cores), 1 + len(neighbours))
