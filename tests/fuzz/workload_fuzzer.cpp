// Workload files. What is read must survive being written and read again.

#include <algorithm>

#include "isobit/tuning.h"
#include "tests/fuzz/harness.h"

namespace isobit::testing {

void fuzz(std::string_view input) {
  // A workload names other files. With no slash, escaped or not, they are in the scratch folder.
  if (input.find_first_of("/\\") != std::string_view::npos) return;
  const Workload workload = read_workload(saved_as("workload", input), DeviceKind::Cpu);
  Workload again;
  accepts([&] {
    again = read_workload(saved_as("workload", workload_json(workload)), DeviceKind::Cpu);
  });
  const auto name = [](const Case& item) { return name_of(item); };
  expect(std::ranges::equal(workload, again, {}, name, name), "a written workload reads otherwise");
}

}  // namespace isobit::testing
