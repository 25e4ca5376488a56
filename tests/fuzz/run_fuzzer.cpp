// Run files, as far as a comparison and a report.

#include <array>

#include "isobit/dashboard.h"
#include "tests/fuzz/harness.h"

namespace isobit::testing {

// A form feed parts two runs. Without one, a run is compared with itself.
void fuzz(std::string_view input) {
  const size_t cut = input.find('\f');
  const std::array paths{saved_as("old.json", input.substr(0, cut)),
                         saved_as("new.json", input.substr(cut + 1))};
  const Comparison comparison = compare_runs(paths[0], paths[1]);
  to_markdown(comparison);
  to_json(comparison);
  report_html(paths);
}

}  // namespace isobit::testing
