// Compiled code on disk, shared by processes. No state of the disk is an error: a damaged entry is
// a miss, and a failed write is a warning.
#pragma once

#include <cstdint>
#include <string>

#include "support/function_ref.h"

namespace isobit::cache {

struct Binary {
  std::string label;  // For listings.
  std::string format;
  std::string bytes;

  friend bool operator==(const Binary&, const Binary&) = default;
};

inline constexpr std::string_view kBinarySuffix = ".bin";

// The entry under `key`, a hash; else the result of build(), which is then stored. Of the processes
// that ask for one key together, one builds and the others wait.
Binary find_or_build(const std::string& key, FunctionRef<Binary()> build);

// Reads the file NAME.bin, whose key is NAME. Throws if it is damaged or too new.
Binary read_binary(const std::string& path);

// The most that the binaries may take: ISOBIT_CACHE_LIMIT_MB, or 1 GiB.
int64_t size_limit();

}  // namespace isobit::cache
