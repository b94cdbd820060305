#pragma once

#include <string>
#include <string_view>

namespace perseus {

constexpr size_t kDigestBytes = 32;

// FIPS 180-4 and RFC 2104. The core links no library, and a reconnection must not wait for Python.
std::string sha256(std::string_view message);
std::string hmac_sha256(std::string_view key, std::string_view message);

// Its time does not tell where the two differ.
bool are_equal_digests(std::string_view a, std::string_view b);

}  // namespace perseus
