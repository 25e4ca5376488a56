// Which schedule a call gets. The tuner stores its results under the keys made here.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "cache/table.h"
#include "runtime/calls/specialization.h"

namespace isobit::runtime {

// Each size rounded up to a power of two.
std::vector<int64_t> bucket_of(std::span<const int64_t> dyn);

// An entry with its key and its labels filled in.
cache::TableEntry table_entry(const Specialization& specialization, std::span<const int64_t> dyn);

struct ScheduleChoice {
  codegen::Schedule schedule;
  std::string_view origin;  // "tuned", "bundle", "shipped" or "default"
  bool exact = false;       // It was tuned for this very bucket.
  double microseconds = 0;  // What it took then.
};

// The entry for this bucket in the user's table, the bundle's or the shipped one; else the entry of
// a neighbouring bucket; else the default for the bucket. An entry that isn't legal is passed over.
ScheduleChoice choose_schedule(const Specialization& specialization, std::span<const int64_t> dyn);

}  // namespace isobit::runtime
