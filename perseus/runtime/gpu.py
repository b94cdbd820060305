"""What is known of the links between a job's GPUs, and what the core asks when it sets them up."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from perseus import _core, log
from perseus.runtime import summary
from perseus.settings import Mode, Settings, Wire
from perseus.transport import interfaces, nccl
from perseus.transport.placement import Placement


@dataclasses.dataclass(frozen=True)
class GpuSetup:
    settings: Settings
    placement: Placement
    address: str | None  # by which this host reaches the others
    without_rdma: dict[int, str]  # the ranks that have none, and their hosts
    front_end: summary.FrontEnd

    def crosses_tcp(self, ranks: Sequence[int]) -> bool:
        """Whether NCCL among these ranks does."""
        spans_hosts = self.placement.count_hosts(ranks) > 1
        return spans_hosts and not self.without_rdma.keys().isdisjoint(ranks)

    @property
    def transport(self) -> int:
        return int(self.settings.gpu_transport)

    @property
    def two_level(self) -> bool:
        """Only if asked for by name, or for a wire format that needs a hop inside the host."""
        if "mode" in self.settings.given:
            return self.settings.mode is Mode.TWO_LEVEL
        is_mixed = "wire" in self.settings.given and self.settings.wire is Wire.MIXED
        return is_mixed or self.sends_blocks

    def has_blocks(self, ranks: Sequence[int]) -> bool:
        """Whether gradients among these ranks may travel so."""
        if "wire_bits" in self.settings.given:
            return self.settings.wire_bits != 32 and self.placement.count_hosts(ranks) > 1
        return self.settings.uses_blocks and self.crosses_tcp(ranks)

    @property
    def sends_blocks(self) -> bool:
        return self.has_blocks(range(self.placement.size))

    @property
    def two_networks(self) -> bool:
        return self.settings.two_networks

    @property
    def fits_lanes(self) -> bool:
        return not ("lanes" in self.settings.given or self.settings.no_lane_tuning)

    def prepare_nccl(self) -> tuple[str, list[str], int, int]:
        nccl.use_interfaces(self.settings.nccl_interfaces, interfaces.name_of(self.address))
        library, paths = self.settings.nccl_library, nccl.likely_paths()
        return library, paths, int(nccl.launch_order()), nccl.free_shared_memory()

    def before_connecting(self, orders_launches: bool) -> None:
        nccl.before_connecting(orders_launches)

    def announce(self, route: _core.GpuRoute) -> None:
        if self.placement.rank != 0:
            return
        if route.uses_nccl:
            host_without_rdma = next(iter(self.without_rdma.values()), None)
            line = summary.of_nccl(
                self.settings, self.placement, route, host_without_rdma, self.front_end
            )
        else:
            line = summary.of_cpu_reduce(self.settings, route.words)
        log.info(line)
