#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "support/bell.h"

namespace perseus {

// Writes the members of a JSON object. Its numbers are the same in every locale.
class JsonObject {
 public:
  template <typename Value>
  JsonObject& add(std::string_view key, const Value& value) {
    return add_json(key, encode(value));
  }
  JsonObject& add_json(std::string_view key, std::string_view json);

  std::string text() const { return "{" + members_ + "}"; }

 private:
  static std::string encode(std::string_view text);
  static std::string encode(Duration duration);  // in microseconds
  static std::string encode(const JsonObject& object) { return object.text(); }

  template <typename Number, typename = std::enable_if_t<std::is_integral_v<Number>>>
  static std::string encode(Number number) {
    if (std::is_same_v<Number, bool>) return number ? "true" : "false";
    return std::to_string(number);
  }

  template <typename Item>
  static std::string encode(const std::vector<Item>& items) {
    std::string list;
    for (const Item& item : items) list.append(list.empty() ? "" : ",").append(encode(item));
    return "[" + list + "]";
  }

  std::string members_;
};

}  // namespace perseus
