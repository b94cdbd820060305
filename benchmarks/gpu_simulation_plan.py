"""The simulated machines, and where each figure is from. None was measured by this project.

GPU: an A100 80GB SXM. Its datasheet gives 2,039 GB/s of memory bandwidth, of which kernels are
assumed to reach 80%. Also assumed: 2 µs more for each kernel or copy, and 25 GB/s over PCIe.

Compute, in mixed precision on one such GPU, from the READMEs of NVIDIA's DeepLearningExamples:

- BERT-large: pre-training at sequence length 512, batches of 32, 210 sequences/s: 152 ms. NVIDIA
  accumulates many such batches; here each is reduced, and followed by an update like Adam's.
- ResNet-50 v1.5: batches of 256, 2,470 images/s: 104 ms, followed by SGD with momentum.

Forward is assumed to take a third of that, and each layer its share of the multiplications. An
update takes the time to read and write its FP32 tensors once.

Links, by bus bandwidth. A collective's latency is that of a ring in NCCL's tuning.cc: 8.4 µs, and
3.4 µs for each step on NVLink and 14 µs for each of the 4 steps on a network.

- NVLink, 8 GPUs in one host: 200 GB/s, as reported in github.com/NVIDIA/nccl-tests/issues/149.
- 100 Gbit/s RDMA, 2 hosts of 8 GPUs: 96% of the line rate, as in the same tracker's issue 119.
- 25 Gbit/s TCP, 2 hosts of 8 GPUs: 94%, which is all that Ethernet's and TCP's headers leave. A
  step on it takes 40 µs, as a small broadcast does in issue 82.

All lanes share the link. Kernels take turns on the GPU: packing is never hidden behind compute, and
it waits for the layer in progress, though its priority would let it in sooner. Not simulated: that
NCCL slows compute down, slow ranks, the latency of Perseus's own messages between hosts, overflows,
Perseus's replica check, and DDP's broadcast of buffers. The host's time is real, but it launches
one kernel a layer, and only 2 ranks have to agree.
"""

from __future__ import annotations

import dataclasses

MEMORY_BYTES_PER_SECOND = 0.8 * 2039e9
_PCIE_BYTES_PER_SECOND = 25e9
_KERNEL_NS = 2_000
_GPUS_PER_HOST = 8
_BASE_LATENCY_NS, _NVLINK_STEP_NS = 8_400, 3_400

FORWARD_SHARE = 1 / 3


@dataclasses.dataclass(frozen=True)
class Training:
    seconds: float  # of forward and backward
    update_bytes: int  # read and written, for each weight


TRAININGS = {"BERT-large": Training(32 / 210, 28), "ResNet-50": Training(256 / 2470, 20)}


@dataclasses.dataclass(frozen=True)
class Link:
    hosts: int
    bytes_per_second: float
    network_step_ns: int = 0
    is_rdma: bool = False

    def stand_in_options(self) -> dict[str, int]:
        """See cpp/tests/stand_in/stand_in.h."""
        gpus = self.hosts * _GPUS_PER_HOST
        network_steps = 2 * self.hosts if self.hosts > 1 else 0
        nvlink_steps = 2 * (gpus - 1) - network_steps
        steps_ns = nvlink_steps * _NVLINK_STEP_NS + network_steps * self.network_step_ns
        return {
            "timed": 1,
            "kernel_ns": _KERNEL_NS,
            "memory_mb_per_s": round(MEMORY_BYTES_PER_SECOND / 1e6),
            "pcie_mb_per_s": round(_PCIE_BYTES_PER_SECOND / 1e6),
            "link_latency_ns": _BASE_LATENCY_NS + steps_ns,
            "link_mb_per_s": round(self.bytes_per_second / 1e6),
            "pretended_size": gpus,
        }


LINKS = {
    "NVLink": Link(1, 200e9),
    "100 Gbit/s RDMA": Link(2, 0.96 * 100e9 / 8, 14_000, is_rdma=True),
    "25 Gbit/s TCP": Link(2, 0.94 * 25e9 / 8, 40_000),
}
