// isobit cache: lists, verifies and prunes the cache.

#include <algorithm>

#include "command.h"
#include "isobit/system.h"
#include "listing.h"
#include "support/error.h"
#include "support/text.h"

namespace isobit::cli {
namespace {

std::optional<int64_t> bytes_to_keep(const Arguments& arguments) {
  if (!arguments.has("--keep-mib")) return std::nullopt;
  const auto mebibytes = parse_integer(arguments.text("--keep-mib"));
  if (!mebibytes || *mebibytes < 0) {
    fail(ErrorKind::Argument, "--keep-mib is '{}'; it must be a whole number from 0 up",
         arguments.text("--keep-mib"));
  }
  return std::min(*mebibytes, INT64_MAX >> 20) << 20;
}

void show(const std::vector<CacheEntry>& entries, const std::string& summary, bool as_json) {
  Listing listing{"entries", {"kind", "label", "bytes", "path", "problem"}};
  for (const CacheEntry& entry : entries) {
    listing.rows.push_back({entry.kind == CacheEntry::Table ? "table" : "binary", entry.label,
                            entry.bytes, entry.path, entry.problem});
  }
  if (as_json || !entries.empty()) print({listing}, as_json);
  if (!as_json) fmt::print("{} in {}\n", summary, cache_folder());
}

ExitStatus run_cache(const Arguments& arguments) {
  const std::string action = lowercase(arguments.text("ACTION"));
  const bool as_json = arguments.has("--json");
  if (action == "prune") {
    const auto removed = prune_cache(bytes_to_keep(arguments));
    show(removed, "Removed " + count_of(removed.size(), "file", "files"), as_json);
    return kFine;
  }
  if (action != "list" && action != "verify") {
    fail(ErrorKind::Argument, "'{}' is not a cache action; use list, verify or prune", action);
  }
  auto entries = cache_entries();
  const size_t count = entries.size();
  if (action == "list") {
    show(entries, fmt::format("{} files", count), as_json);
    return kFine;
  }
  std::erase_if(entries, [](const CacheEntry& entry) { return entry.problem.empty(); });
  show(entries, fmt::format("{} of {} files are damaged", entries.size(), count), as_json);
  return entries.empty() ? kFine : kMismatch;
}

const Registration kCache({"cache",
                           "List, verify or prune the cache",
                           {{"ACTION", "", "list, verify or prune", Option::Required},
                            {"--keep-mib", "N",
                             "prune: keep this much of the most recently used binaries"},
                            json_option()},
                           run_cache});

}  // namespace
}  // namespace isobit::cli
