#include "language/spelling.h"

#include <algorithm>
#include <numeric>

#include "support/error.h"
#include "support/text.h"

namespace isobit::language {
namespace {

// Insertions, deletions, replacements and swaps of neighbours.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> older(b.size() + 1);
  std::vector<size_t> old(b.size() + 1);
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 0; i < a.size(); ++i) {
    older.swap(old);
    old.swap(row);
    row[0] = i + 1;
    for (size_t j = 0; j < b.size(); ++j) {
      row[j + 1] = std::min({row[j] + 1, old[j + 1] + 1, old[j] + (a[i] == b[j] ? 0 : 1)});
      const bool swapped = i > 0 && j > 0 && a[i] == b[j - 1] && a[i - 1] == b[j];
      if (swapped) row[j + 1] = std::min(row[j + 1], older[j - 1] + 1);
    }
  }
  return row.back();
}

}  // namespace

std::string suggest(std::string_view name, const std::vector<std::string_view>& known,
                    std::string_view otherwise) {
  const std::string lower = lowercase(name);
  std::string_view best;
  size_t least = (name.size() + 1) / 3 + 1;
  for (const std::string_view candidate : known) {
    const size_t distance = edit_distance(lower, lowercase(candidate));
    if (distance >= least) continue;
    least = distance;
    best = candidate;
  }
  return best.empty() ? std::string(otherwise) : fmt::format("did you mean `{}`?", best);
}

}  // namespace isobit::language
