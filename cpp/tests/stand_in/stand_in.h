// Controls the stand-ins for the CUDA driver (libcuda.so.1, which exports these functions) and
// for NCCL (libnccl.so.2). They are compiled against NVIDIA's headers and share no declaration
// with the product, so they cannot share its mistakes. There are 8 devices. Ranks may be threads
// or processes; options, counters and violations belong to the process.
//
// Two of NCCL's variables are read whenever a communicator is made:
//
//   NCCL_LAUNCH_ORDER_IMPLICIT=1  A launch is refused if another thread was the last to launch on
//                                 any live communicator of the device. NCCL fails only in a race.
//   NCCL_RUNTIME_CONNECT=0        The communicator takes 640 MiB of the device at once, instead of
//                                 128 MiB at once and 384 MiB at its first collective. Each rank
//                                 really takes 32.6 MiB of /dev/shm, as it always does if the
//                                 communicator crosses hosts.
#pragma once

#include <cuda.h>
#include <stddef.h>

extern "C" {

// Restores the default options, zeroes the counters and forgets the violations. A call that is
// blocked in ncclCommInitRankConfig fails.
void stand_in_reset(void);

// Sets an option of one device, or of all if `device` is -1. An unknown name ends the process.
//
//   seed               of the delays in streams and of the order of a kernel's blocks
//   lazy               1: work runs only once a query or a wait, on any rank, depends on it
//   collective_slots   how many collectives the device runs at once (2)
//   driver_version     (13000)
//   nccl_version       (that of nccl.h)
//   uuid               devices with one value are one GPU, across processes too (the ordinal)
//   pci_bus            devices with one value are MIG slices of one GPU (the ordinal)
//   host               devices with one value are in one host (0)
//   memory_limit       the bytes of the device, for cuMemAlloc and communicators (80 GiB)
//   foreign_memory     1: unknown addresses are host memory that counts as device memory, and
//                      the host's own code is the default stream's work: cuStreamWaitEvent on that
//                      stream blocks, unless the device is held or timed. That is no host wait.
//   hold_ms            N: work enqueued from now on runs only once the host waits for it, whatever
//                      peers need. A synchronization is such a wait, and so are queries of one
//                      point that have gone on for N ms. 0 releases everything.
//   capturing          1: streams of the default priority are capturing, and must not wait for an
//                      event; a thread in the global capture mode must not query one
//   nonblocking        1: new communicators behave as with NCCL_COMM_BLOCKING=0
//   fail_collective    N: the Nth collective from now never ends, and reports ncclRemoteError
//   hang_collective    N: the same, with no error
//   block_enqueue      N: the Nth collective call from now blocks until an abort, then fails
//   fail_init          1: ncclCommInitRankConfig fails at once, which leaves the peers waiting
//   hang_abort         1: ncclCommAbort never returns; its collectives end at the next reset
//   sticky_error       1: queries, launches and copies give CUDA_ERROR_ILLEGAL_ADDRESS
//   report_dead_peers  1: waiting for a rank whose process died gives ncclRemoteError (1)
//
// These are for simulations. All are 0 at first, and a rate of 0 is unlimited.
//
//   timed              1, on all ranks: kernels, copies and collectives touch no data and only take
//                      time, with no seeded delays. No scan finds an overflow. A group with sends
//                      or receives still moves its data, however long that takes.
//   kernel_ns          what a kernel or a copy takes besides the time for its bytes
//   memory_mb_per_s    for the bytes that a kernel reads and writes. Kernels take turns.
//   pcie_mb_per_s      for copies to and from the host
//   link_latency_ns    of a collective
//   link_mb_per_s      the bus bandwidth, which all communicators of the device share
//   pretended_size     the n by which an allreduce sends 2(n-1)/n of its bytes, if not the real one
//
// The sends and receives of one group on one communicator count as one collective, here and in the
// counters. The two versions are those of the calling thread's device, or else of device 0.
void stand_in_set(int device, const char* option, long value);

// Reads a counter of one device, or the total if `device` is -1.
//
//   since the last reset:      kernel_launches, collectives, collective_bytes (of send buffers),
//                              device_synchronizations (see below), driver_calls,
//                              net_ib, net_socket (communicators made with that netName),
//                              socket_collectives (on the latter), avg_collectives (ncclAvg),
//                              in_place_collectives (as NCCL defines that), reduce_scatters,
//                              host_waits (synchronizations, and queries that end a hold)
//   made since, and alive now: allocations (device and pinned), streams, events, communicators,
//                              contexts (retains), cold_communicators (with no collective yet),
//                              communicator_bytes (of the device), shm_bytes (of /dev/shm)
//
// Besides cuStreamSynchronize and cuEventSynchronize, these synchronize: a copy to pageable memory,
// freeing memory, loading or unloading a module, and aborting a communicator.
long stand_in_count(int device, const char* counter);

// The illegal things done since the last call, one a line. Valid until this thread's next call.
const char* stand_in_take_violations(void);

// Enqueues a kernel of the caller's own, which only takes time. It needs no context.
CUresult stand_in_compute(int device, CUstream stream, long nanoseconds);

// Copy at once, ordered with no stream.
void stand_in_read(void* host, CUdeviceptr from, size_t bytes);
void stand_in_write(CUdeviceptr to, const void* host, size_t bytes);

// Frees without waiting for the device, as a caching allocator does.
void stand_in_release(CUdeviceptr address);
}
