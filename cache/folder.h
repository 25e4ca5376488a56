// Where the cache lives. It holds code that processes will run, so a folder that other users can
// write is refused unless ISOBIT_CACHE_SHARED=1.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace isobit::cache {

inline constexpr std::string_view kBinaries = "binaries";
inline constexpr std::string_view kTables = "tables";

// The path of one of those parts, which is made if it can be. If there is no cache, or it is
// refused, that is a warning and the result is empty.
std::optional<std::string> open_part(std::string_view part);

// One warning covers every way in which the cache's disk fails this process.
void warn_of_cache(std::string_view problem);

}  // namespace isobit::cache
