// Listing, verifying and shrinking the cache. The public side is in isobit/system.h.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "isobit/system.h"

namespace isobit::cache {

// Removes the least recently used binaries of a folder until the rest fit, and what killed
// processes left behind long ago. Returns the binaries removed.
std::vector<CacheEntry> evict(const std::string& folder, int64_t keep_bytes);

}  // namespace isobit::cache
