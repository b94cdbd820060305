#pragma once

#include <cstdint>
#include <string>

#include "support/topology.h"

namespace perseus {

// Why a job has ended. The text is for people: code goes by the kind and the rank.
struct Failure {
  // perseus/failure.py has the same, and says what each means.
  enum Kind : uint8_t { kFailed, kLost, kSilent, kLeft, kStalled, kKindCount };
  static constexpr int kNobody = -1;

  // Its text names the culprit, and goes on with `rest`.
  static Failure of(Kind kind, const Topology& topology, int culprit, const std::string& rest) {
    return blaming(kind, topology, culprit, topology.who(culprit) + " " + rest);
  }

  // `culprit` may be kNobody.
  static Failure blaming(Kind kind, const Topology& topology, int culprit, std::string text) {
    if (culprit == kNobody) return {kind, kNobody, "", std::move(text)};
    return {kind, topology.shown(culprit), topology.host_name_of(culprit), std::move(text)};
  }

  Kind kind = kFailed;
  int32_t rank = kNobody;  // by its number in the whole program
  std::string host = {};
  std::string text = {};
};

}  // namespace perseus
