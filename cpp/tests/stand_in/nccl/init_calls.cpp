// The entry points that make a communicator.
#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <random>

#include "tests/stand_in/driver/calls.h"
#include "tests/stand_in/nccl/communicator.h"

namespace stand_in {
namespace {

// All of an id follows from its first word, so that one which was cut short is recognised.
ncclUniqueId spell_out(uint64_t id) {
  uint64_t words[sizeof(ncclUniqueId) / sizeof id];
  for (size_t i = 0; i < std::size(words); ++i) words[i] = id + i * 0x0101010101010101;
  ncclUniqueId spelt;
  std::memcpy(&spelt, words, sizeof spelt);
  return spelt;
}

uint64_t read_id(const ncclUniqueId& given) {
  uint64_t id;
  std::memcpy(&id, &given, sizeof id);
  require_argument(std::memcmp(spell_out(id).internal, given.internal, sizeof given) == 0,
                   "the id did not come from ncclGetUniqueId");
  return id;
}

ncclConfig_t read_config(const ncclConfig_t* given) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  if (!given) return config;
  size_t size;
  std::memcpy(&size, given, sizeof size);
  require_argument(size >= offsetof(ncclConfig_t, trafficClass) && size <= sizeof config,
                   "the config's size is that of no layout since 2.18");
  std::memcpy(&config, given, size);
  require_argument(config.magic == NCCL_API_MAGIC, "the config's magic is wrong");
  require_argument(config.version >= NCCL_VERSION(2, 18, 0) && config.version <= NCCL_VERSION_CODE,
                   "the config's version is unknown");
  // NCCL goes by the version to tell which fields are there. commName came with 2.27.
  require_argument(
      size > offsetof(ncclConfig_t, commName) || config.version < NCCL_VERSION(2, 27, 0),
      "the config's version has more fields than its size");

  const auto is_set = [](int field) { return field != NCCL_CONFIG_UNDEF_INT; };
  for (int flag : {config.blocking, config.splitShare}) {
    require_argument(!is_set(flag) || flag == 0 || flag == 1, "blocking and splitShare are 0 or 1");
  }
  for (int ctas : {config.minCTAs, config.maxCTAs}) {
    require_argument(!is_set(ctas) || ctas > 0, "minCTAs and maxCTAs must be positive");
  }
  require_argument(!is_set(config.maxCTAs) || config.minCTAs <= config.maxCTAs,
                   "minCTAs exceeds maxCTAs");
  require_argument(!is_set(config.cgaClusterSize) || config.cgaClusterSize >= 0,
                   "cgaClusterSize is negative");
  // NCCL 2.26 reads it whatever the config's version, even from what was padding before.
  require_argument(!is_set(config.trafficClass), "trafficClass is set");
  return config;
}

void choose_network(Communicator& communicator, const char* name) {
  if (!name) return;
  const bool is_ib = strcasecmp(name, "IB") == 0;
  require_argument(is_ib || strcasecmp(name, "Socket") == 0, "netName is no network of NCCL's");
  communicator.uses_sockets = !is_ib;
  count(communicator.device, is_ib ? Counter::kNetIb : Counter::kNetSocket);
}

bool wants_implicit_order(int device) {
  const char* value = std::getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
  return value && std::strcmp(value, "1") == 0 &&
         option(device, Option::kNcclVersion) >= NCCL_VERSION(2, 26, 0);
}

// Whether all ranks have come. The registry must be locked.
bool try_to_meet(Communicator& communicator, long resets_before) {
  const Segment& segment = communicator.segment;
  std::vector<long> members;
  for (int rank = 0; rank < communicator.size; ++rank) {
    if (segment.seat(rank).joined) {
      members.push_back(segment.seat(rank).uuid);
    } else if (communicator.aborted || resets() != resets_before) {
      segment.unlink();
      throw Failure{ncclSystemError, text("gave up waiting for rank ", rank)};
    } else {
      return false;
    }
  }
  bool crosses_hosts = false;
  for (int rank = 0; rank < communicator.size; ++rank) {
    crosses_hosts |= segment.seat(rank).host != segment.seat(0).host;
    if (segment.seat(rank).max_ctas != segment.seat(0).max_ctas) {
      throw misuse(ncclInvalidUsage, text("maxCTAs differs between ranks 0 and ", rank));
    }
  }
  std::sort(members.begin(), members.end());
  if (std::adjacent_find(members.begin(), members.end()) != members.end()) {
    throw misuse(ncclInvalidUsage, "Duplicate GPU detected: two ranks are on one device");
  }
  communicator.charges.emplace(communicator.device, crosses_hosts);
  communicator.members = std::move(members);
  return true;
}

void wait_to_meet(Communicator& communicator, ncclComm_t handle, long resets_before) {
  Gong& gong = communicator.segment.commons().progress;
  for (uint32_t seen = gong.strikes();; seen = gong.strikes()) {
    auto lock = lock_registry();
    try {
      if (try_to_meet(communicator, resets_before)) return;
    } catch (const Failure&) {
      the<Registry>().communicators.erase(handle);
      throw;
    }
    lock.unlock();
    gong.wait(seen);
  }
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = option(current_device(), Option::kNcclVersion);
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::once_flag swept;
  std::call_once(swept, remove_abandoned_segments);
  std::random_device entropy;
  *id = spell_out(std::uniform_int_distribution<uint64_t>()(entropy));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* given) {
  const long resets_before = resets();
  const ncclResult_t result = nccl_call(__func__, [&] {
    const int device = current_device();
    if (device == kNoDevice) throw misuse(ncclUnhandledCudaError, "no context is current");
    require_argument(rank >= 0 && rank < size, "the rank is out of range");
    const ncclConfig_t config = read_config(given);

    // A rank that is to fail maps the segment too, so that the file goes once all have come.
    const auto communicator = std::make_shared<Communicator>(read_id(id), size, rank, device);
    if (option(device, Option::kFailInit)) throw Failure{ncclSystemError, "an injected failure"};
    choose_network(*communicator, config.netName);
    communicator->nonblocking = config.blocking == 0 || option(device, Option::kNonblocking);
    communicator->orders_launches = wants_implicit_order(device);
    communicator->alive.emplace(device, Counter::kCommunicators);
    if (communicator->nonblocking) {
      communicator->unfinished = std::make_shared<Unfinished>();
      communicator->unfinished->try_to_finish = [self = communicator.get(), resets_before] {
        return try_to_meet(*self, resets_before);
      };
    }

    Seat& seat = communicator->own_seat();
    seat.uuid = option(device, Option::kUuid);
    seat.host = option(device, Option::kHost);
    seat.max_ctas = config.maxCTAs;
    seat.joined = true;
    communicator->segment.commons().progress.strike();

    // The handle comes out before the wait, so that another thread can abort it.
    const auto handle = reinterpret_cast<ncclComm_t>(fresh_handle());
    {
      const auto lock = lock_registry();
      the<Registry>().communicators[handle] = communicator;
    }
    __atomic_store_n(out, handle, __ATOMIC_RELEASE);
    if (communicator->nonblocking) return ncclInProgress;
    wait_to_meet(*communicator, handle, resets_before);
    return ncclSuccess;
  });
  if (result != ncclSuccess && result != ncclInProgress)
    __atomic_store_n(out, nullptr, __ATOMIC_RELEASE);
  return result;
}

}  // extern "C"
}  // namespace stand_in
