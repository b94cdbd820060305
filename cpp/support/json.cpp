#include "support/json.h"

#include <algorithm>
#include <cstdio>

namespace perseus {

JsonObject& JsonObject::add_json(std::string_view key, std::string_view json) {
  members_.append(members_.empty() ? "" : ",").append(encode(key)).append(":").append(json);
  return *this;
}

std::string JsonObject::encode(std::string_view text) {
  std::string json = "\"";
  for (const char each : text) {
    char escaped[8] = {each};
    if (each == '"' || each == '\\' || static_cast<unsigned char>(each) < ' ') {
      std::snprintf(escaped, sizeof escaped, "\\u%04x", each);
    }
    json += escaped;
  }
  return json + '"';
}

std::string JsonObject::encode(Duration duration) {
  const auto nanoseconds = std::max<int64_t>(duration / std::chrono::nanoseconds(1), 0);
  return std::to_string(nanoseconds / 1000) + "." +
         std::to_string(1000 + nanoseconds % 1000).substr(1);
}

}  // namespace perseus
