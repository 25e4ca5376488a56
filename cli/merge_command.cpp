// isobit merge: combines the tables of shards or of other machines.

#include <fmt/core.h>

#include "command.h"
#include "isobit/tuning.h"
#include "support/text.h"

namespace isobit::cli {
namespace {

ExitStatus run_merge(const Arguments& arguments) {
  const int64_t buckets = merge_tables(arguments.list("TABLE"), arguments.text("--out"));
  if (arguments.has("--json")) {
    fmt::print("{{\"version\": 1, \"buckets\": {}}}\n", buckets);
  } else {
    fmt::print(stderr, "Merged {} into {}\n", count_of(buckets, "bucket", "buckets"),
               arguments.has("--out") ? arguments.text("--out") : cache_folder());
  }
  return kFine;
}

const Registration kMerge({"merge",
                           "Merge tuning tables, keeping the faster entry for each bucket",
                           {{"TABLE", "", "Table files, folders of them, or cache folders",
                             Option::OneOrMore},
                            {"--out", "FILE", "Merge into this file, and not into the cache"},
                            json_option()},
                           run_merge});

}  // namespace
}  // namespace isobit::cli
