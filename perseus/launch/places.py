"""The variables that tell each rank where it is."""

from __future__ import annotations

import math
from collections.abc import Sequence

from perseus.launch.agents import AgentHandle
from perseus.launch.plan import LaunchPlan
from perseus.transport.placement import Placement


def threads_of(
    agent: AgentHandle, by_rank: Sequence[AgentHandle], plan: LaunchPlan
) -> dict[str, str]:
    """A fair share of a machine's cores, to some of which mpirun may have bound the rank."""
    if plan.environment().get("OMP_NUM_THREADS", "").strip():
        return {}
    neighbours = [each for each in by_rank if each.hello.get("machine") == agent.hello["machine"]]
    cores = {core for each in neighbours for core in each.hello["cores"]}
    share = min(len(cores), agent.hello["quota"]) / max(len(neighbours), 1)
    return {"OMP_NUM_THREADS": str(max(1, min(math.floor(share), len(agent.hello["cores"]))))}


def of_ranks(by_rank: Sequence[AgentHandle]) -> list[dict[str, str]]:
    first_on: dict[tuple[str | None, str], int] = {}
    leaders = tuple(
        first_on.setdefault((None if each.given_name else each.hello["machine"], each.name), rank)
        for rank, each in enumerate(by_rank)
    )
    variables = []
    for rank, agent in enumerate(by_rank):
        place = Placement(rank, leaders)
        numbers = {
            "RANK": rank,
            "SIZE": place.size,
            "LOCAL_RANK": place.local_rank,
            "LOCAL_SIZE": len(place.local_ranks),
            "CROSS_RANK": place.cross_ranks.index(rank),
            "CROSS_SIZE": len(place.cross_ranks),
            "HOSTNAME": agent.name,
        }
        variables.append({f"HOROVOD_{name}": str(value) for name, value in numbers.items()})
    return variables
