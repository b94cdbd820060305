"""Opens the store that `init_process_group` needs, for ranks that have met in another way."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from perseus import settings
from perseus.errors import SettingsError
from perseus.rendezvous import detection, torch_store
from perseus.rendezvous.base import SPARE_DESCRIPTORS, Rendezvous
from perseus.transport import between_hosts, interfaces, resources
from perseus.transport.placement import Placement, machine_id

_LOOPBACK = "127.0.0.1"


def open_store(rendezvous: Rendezvous, given: Mapping[str, str], rank: int) -> dist.Store:
    """All ranks call this, each with its rank in torch's group. It sets torchrun's variables."""

    def introduce() -> dict[str, Any]:
        resources.require_descriptors(SPARE_DESCRIPTORS)  # or this host would seem another
        return {"rank": rank, "machine": machine_id()}

    cards = rendezvous.everyone(introduce)
    if sorted(card["rank"] for card in cards) != list(range(rendezvous.size)):
        raise SettingsError(
            f"the launcher started {rendezvous.size} ranks, but init_process_group() was not given "
            f"each rank from 0 to {rendezvous.size - 1} once: unset RANK, or leave out `rank`"
        )
    placement = Placement(rendezvous.rank, Placement.leaders_of(x["machine"] for x in cards))
    master, own = _find_addresses(rendezvous, placement, given)
    stores: list[dist.TCPStore] = []

    def serve() -> dict[str, Any] | None:
        if placement.rank != 0:
            return None
        port = detection.whole_number(given, "MASTER_PORT") if "MASTER_PORT" in given else 0
        stores.append(torch_store.serve(master, port, placement.size))
        return {"port": stores[0].port, "prefix": secrets.token_hex(8)}

    def connect() -> dict[str, str]:
        resources.require_descriptors(1 + SPARE_DESCRIPTORS)  # torch would try again for minutes
        if not stores:
            stores.append(dist.TCPStore(master, server["port"]))
        return interfaces.for_gloo(own)

    server = rendezvous.everyone(serve)[0]
    for_gloo = rendezvous.everyone(connect)[placement.rank]
    _export({**placement.for_torch(master, server["port"]), "RANK": str(rank), **for_gloo}, given)
    return dist.PrefixStore(server["prefix"], stores[0])  # an earlier group's may be on that port


def _export(variables: Mapping[str, str], given: Mapping[str, str]) -> None:
    new = {name: text for name, text in variables.items() if name not in given}
    detection.exported.update(new)
    os.environ.update(new)


def _find_addresses(
    rendezvous: Rendezvous, placement: Placement, given: Mapping[str, str]
) -> tuple[str, str]:
    """Rank 0's as this host reaches it, and this host's end of that link."""
    if len(placement.hosts) == 1:
        return _LOOPBACK, _LOOPBACK
    listeners = []

    def invite() -> dict[str, Any] | None:
        resources.require_descriptors(1 + len(placement.hosts) * (placement.rank == 0))
        if placement.rank != 0:
            return None
        listeners.append(cleanup.enter_context(between_hosts.listen(None, 0, False)))
        variable = settings.variable_of("interfaces")
        names = settings.read_one(given, "interfaces")
        meant = [interfaces.address_of(name, variable) for name in names]
        meant += interfaces.resolve(given["MASTER_ADDR"]) if "MASTER_ADDR" in given else ()
        return {
            "addresses": interfaces.outside_addresses(meant),
            "port": listeners[0].getsockname()[1],
            "secret": secrets.token_hex(32),
        }

    def link() -> tuple[str, str] | None:
        secret = bytes.fromhex(invitation["secret"])
        if placement.rank == 0:
            links = between_hosts.admit_leaders(listeners[0], placement, secret, cleanup)
            return (between_hosts.own_address(links[min(links)]),) * 2
        if placement.rank != placement.leader:
            return None
        addresses, port = invitation["addresses"], invitation["port"]
        with between_hosts.call(addresses, port, secret, placement.rank) as connection:
            return connection.getpeername()[0], between_hosts.own_address(connection)

    with contextlib.ExitStack() as cleanup:
        invitation = rendezvous.everyone(invite)[0]
        master, own = rendezvous.everyone(link)[placement.leader]
    return master, own
