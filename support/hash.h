// Content hashes, for cache keys, checksums and fingerprints of outputs.
#pragma once

#include <string>
#include <string_view>

namespace isobit {

// XXH3's 128 bits as 32 hex digits. Stored files hold these, so the function can't change.
std::string hash_bytes(std::string_view bytes);

}  // namespace isobit
