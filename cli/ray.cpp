#include "ray.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "output_path.h"
#include "python.h"
#include "selection.h"
#include "support/error.h"
#include "support/json.h"

namespace isobit::cli {
namespace {

std::string device_kind(const Arguments& arguments) {
  if (!arguments.has("--device")) return "";
  const std::string name = to_string(parse_device(arguments.list("--device").front()));
  if (arguments.list("--device").size() > 1 ||
      arguments.list("--device").front().find(':') != std::string::npos) {
    fail(ErrorKind::Argument, "with --ray, --device names one kind: cpu, cuda or hip");
  }
  return name.substr(0, name.find(':'));
}

std::vector<std::string> task_flags(const Arguments& arguments) {
  std::vector<std::string> flags;
  for (const char* flag : {"--exhaustive", "--retune"}) {
    if (arguments.has(flag)) flags.emplace_back(flag);
  }
  if (arguments.seconds("--timeout")) flags.push_back("--timeout=" + arguments.text("--timeout"));
  return flags;
}

nlohmann::json workload_for(const Arguments& arguments, DeviceKind device) {
  const Workload workload = select_cases(arguments, named_workload(arguments, device));
  validate(workload);
  return parse_json(workload_json(workload), "the workload");
}

// The cluster's kind of device isn't known here, and a workload file may have sizes for each.
nlohmann::json workloads(const Arguments& arguments) {
  const nlohmann::json on_gpu = workload_for(arguments, DeviceKind::Cuda);
  return {{"gpu", on_gpu},
          {"cpu", arguments.has("KERNEL") ? workload_for(arguments, DeviceKind::Cpu) : on_gpu}};
}

// A file with no name, which the next program inherits. A workload is too long for an argument.
std::string inherited_file(const std::string& text) {
  const int file = memfd_create("isobit-request", 0);
  if (file < 0 || write(file, text.data(), text.size()) != std::ssize(text)) {
    fail(ErrorKind::Environment, "the sweep can't be passed to Python: {}", std::strerror(errno));
  }
  return fmt::format("/proc/self/fd/{}", file);
}

}  // namespace

void tune_on_ray(const Arguments& arguments) {
  check_output_path(arguments, kTableFormat);
  const auto budget = arguments.seconds("--budget");
  const nlohmann::json request{
      {"address", arguments.text("--ray")},
      {"device", device_kind(arguments)},
      {"workloads", workloads(arguments)},
      {"flags", task_flags(arguments)},
      {"budget_seconds", budget ? nlohmann::json(*budget) : nlohmann::json()},
      {"cache", cache_folder()},
      {"out", arguments.text("--out")},
      {"as_json", arguments.has("--json")}};
  continue_in_python({"ray", inherited_file(json_text(request))});
}

}  // namespace isobit::cli
