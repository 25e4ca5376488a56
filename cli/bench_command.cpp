// isobit bench: times kernels, and writes the run as Google Benchmark JSON.

#include <algorithm>
#include <array>
#include <cstdio>

#include "output_path.h"
#include "selection.h"
#include "support/error.h"
#include "support/files.h"
#include "support/text.h"
#include "sweeping.h"

namespace isobit::cli {
namespace {

constexpr int64_t kMaxRepetitions = 10000;

// Empty outside a repository.
std::string current_commit() {
  // NOLINTNEXTLINE(bugprone-command-processor): the command holds none of the user's text.
  std::FILE* git = popen("git rev-parse --verify --quiet HEAD 2>/dev/null", "r");
  if (git == nullptr) return {};
  std::array<char, 128> line{};
  const size_t length = std::fread(line.data(), 1, line.size(), git);
  pclose(git);
  return std::string(trim({line.data(), length}));
}

DeviceDescription description_of(DeviceId id, const std::vector<DeviceDescription>& present) {
  const auto found = std::ranges::find(present, id, &DeviceDescription::id);
  return found == present.end() ? DeviceDescription{id} : *found;
}

ExitStatus run_bench(const Arguments& arguments) {
  const int64_t repetitions = arguments.count("--repetitions").value_or(TaskOptions{}.repetitions);
  if (repetitions > kMaxRepetitions) {
    fail(ErrorKind::Argument, "--repetitions is {}; the limit is {}", repetitions, kMaxRepetitions);
  }
  const SweepOptions options{.task = Task::Bench,
                             .each = {.repetitions = static_cast<int>(repetitions)},
                             .devices = chosen_devices(arguments, /*all_alike=*/false)};
  if (options.devices.size() > 1) fail(ErrorKind::Argument, "bench runs on one device");
  const DeviceId device = options.devices.front();
  const Workload workload = select_cases(arguments, named_workload(arguments, device.kind));
  check_output_path(arguments, kRunFormat);
  if (!arguments.has("--out")) return status_of(run_and_show(arguments, workload, options));
  const std::string commit =
      arguments.has("--commit") ? arguments.text("--commit") : current_commit();
  const DeviceDescription description = description_of(device, present_devices(arguments));
  return status_of(run_and_show(arguments, workload, options, [&](auto results) {
    write_file(arguments.text("--out"), benchmark_json(workload, results, description, commit));
  }));
}

const Registration kBench(
    {"bench", "Check and time kernels under the schedules that calls get",
     sweep_options({{"--out", "FILE", "Write the run as Google Benchmark JSON"},
                    {"--repetitions", "N", "Measurements of each case (10)"},
                    {"--commit", "TEXT", "The commit to record (the current folder's)"},
                    schedule_option()}),
     run_bench});

}  // namespace
}  // namespace isobit::cli
