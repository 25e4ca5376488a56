#include "selection.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "python.h"
#include "support/error.h"
#include "support/text.h"

namespace isobit::cli {
namespace {

bool names_workload(const std::string& subject) {
  const std::string lower = lowercase(subject);
  if (lower.ends_with(".json") || lower.ends_with(".jsonl")) return true;
  const std::vector<std::string> shipped = Kernel::shipped_names();
  if (lower.ends_with(".kern") || std::ranges::count(shipped, subject) > 0) return false;
  struct stat file{};
  return stat(subject.c_str(), &file) == 0;
}

// What may be OWNER/NAME on the Hugging Face Hub becomes a folder with that model's configs.
std::string local_model(const std::string& model) {
  const bool may_be_name = std::ranges::count(model, '/') == 1 && !model.ends_with(".json") &&
                           model.front() != '.' && model.front() != '/' && model.back() != '/';
  if (!may_be_name || access(model.c_str(), F_OK) == 0) return model;
  return ask_python({"fetch-configs", model});
}

// What was read and assumed goes to standard error if standard output is for JSON.
Workload model_workload(const Arguments& arguments, const std::string& path, bool lists_packing) {
  std::vector<std::string> settings = arguments.list("--set");
  const auto sets_it = [](const std::string& text) { return text.starts_with("LIST_PACKING="); };
  if (lists_packing && std::ranges::none_of(settings, sets_it))
    settings.emplace_back("LIST_PACKING=1");
  const ModelPlan plan = plan_model(path, {.tensor_parallel = arguments.count("--tp").value_or(1),
                                           .expert_parallel = arguments.count("--ep").value_or(1),
                                           .settings = settings});
  std::FILE* out = arguments.has("--json") ? stderr : stdout;
  fmt::print(out, "{}\n", plan.summary);
  for (const std::string& note : plan.notes) fmt::print(out, "Note: {}\n", note);
  std::fflush(out);  // In a log, the plan comes before any error about it.
  return plan.workload;
}

Workload kernel_workload(const Arguments& arguments, const std::string& subject) {
  const Kernel kernel = Kernel::load(subject);
  Workload workload;
  for (const Bindings& bindings : expand_settings(kernel.signature(), arguments.list("--set"))) {
    workload.push_back({kernel, bindings});
  }
  return workload;
}

void check_inputs(const Arguments& arguments) {
  const bool has_model = arguments.has("--model");
  const std::vector<std::string>& subjects = arguments.list("KERNEL");
  if (!has_model && subjects.empty()) {
    fail(ErrorKind::Argument, "give at least one of a kernel, a workload file and --model");
  }
  if (!has_model && (arguments.has("--tp") || arguments.has("--ep"))) {
    fail(ErrorKind::Argument, "--tp and --ep divide a model, so they need --model");
  }
  const bool is_set_unused =
      arguments.has("--set") && !has_model && std::ranges::all_of(subjects, names_workload);
  for (const std::string& subject : subjects) {
    if (!names_workload(subject)) continue;
    if (access((subject + "/config.json").c_str(), F_OK) == 0) {
      fail(ErrorKind::Argument, "{0} is a model's folder, not a workload; use --model {0}",
           subject);
    }
    if (is_set_unused || arguments.has("--routing")) {
      fail(ErrorKind::Argument,
           "{} is a workload, which takes neither --set nor --routing; "
           "--filter picks among its cases",
           subject);
    }
  }
}

Workload shard_of(const Workload& workload, const std::string& text) {
  const auto parts = split(text, '/');
  const auto index = parse_integer(parts[0]);
  const auto count = parts.size() == 2 ? parse_integer(parts[1]) : std::nullopt;
  if (!index || !count || *index < 1 || *index > *count) {
    fail(ErrorKind::Argument, "--shard is '{}'; write I/N, with I from 1 to N", text);
  }
  Workload shard;
  for (int64_t i = 0; i < std::ssize(workload); ++i) {
    if (i % *count == *index - 1) shard.push_back(workload[i]);
  }
  return shard;
}

}  // namespace

Option schedule_option() { return {"--schedule", "TEXT", "Use this schedule"}; }

std::vector<Option> input_options(const std::vector<Option>& own) {
  std::vector<Option> options{
      {"KERNEL", "", "Shipped kernels, path.kern[:name], or workload files", Option::Any},
      {"--set", "NAME=VALUE", "A size or a dtype; T=1,8,64 sweeps", Option::Any},
      {"--model", "PATH", "What this config.json, model folder or Hub name needs", Option::Any},
      {"--tp", "N", "The model's tensor-parallel size"},
      {"--ep", "N", "The model's expert-parallel size"}};
  options.insert(options.end(), own.begin(), own.end());
  return options;
}

std::vector<Option> sweep_options(const std::vector<Option>& own) {
  std::vector<Option> options{
      {"--routing", "NAME", "How a kernel's indices are spread: uniform or zipf"},
      {"--filter", "TEXT", "Only the cases whose name holds this; repeat it for more", Option::Any},
      {"--shard", "I/N", "Only every Nth case, starting with the Ith"},
      {"--device", "DEVICE", "cpu, cuda[:N] or hip[:N]; tune and check take several", Option::Any},
      {"--timeout", "TIME", "When a schedule counts as hung (10s on a GPU, 5m on the host)"},
      {"--in-process", "", "Use no worker process: for profilers and debuggers"},
      {"--verbose", "", "Show every schedule that was tried"},
      json_option()};
  options.insert(options.end(), own.begin(), own.end());
  return input_options(options);
}

std::vector<DeviceDescription> present_devices(const Arguments& arguments) {
  return arguments.has("--in-process") ? devices() : probe_devices();
}

std::vector<DeviceId> chosen_devices(const Arguments& arguments, bool all_alike) {
  std::vector<DeviceId> chosen;
  for (const std::string& text : arguments.list("--device")) {
    const DeviceId device = parse_device(text);
    if (std::ranges::count(chosen, device) == 0) chosen.push_back(device);
  }
  if (!chosen.empty()) return chosen;
  const std::vector<DeviceDescription> present = present_devices(arguments);
  for (const DeviceDescription& device : present) {
    // An H100 and an H200 have one SKU.
    const bool is_alike = device.sku == present.front().sku && device.name == present.front().name;
    if (is_alike && (all_alike || chosen.empty())) chosen.push_back(device.id);
  }
  return chosen;
}

Workload named_workload(const Arguments& arguments, DeviceKind device, bool lists_packing) {
  check_inputs(arguments);
  Workload workload;
  std::set<std::string> names;
  const auto add = [&](const Workload& more) {
    for (const Case& item : more) {
      if (names.insert(name_of(item)).second) workload.push_back(item);
    }
  };
  for (const std::string& model : arguments.list("--model")) {
    add(model_workload(arguments, local_model(model), lists_packing));
  }
  for (const std::string& subject : arguments.list("KERNEL")) {
    add(names_workload(subject) ? read_workload(subject, device)
                                : kernel_workload(arguments, subject));
  }
  return workload;
}

Workload select_cases(const Arguments& arguments, Workload workload) {
  if (arguments.has("--routing")) {
    for (Case& item : workload) item.routing = parse_routing(arguments.text("--routing"));
  }
  if (arguments.has("--filter")) {
    const std::string example = name_of(workload.front());
    std::erase_if(workload, [&](const Case& item) {
      const std::string name = name_of(item) + "/";
      return std::ranges::none_of(arguments.list("--filter"), [&](const std::string& text) {
        return name.find(text) != std::string::npos;
      });
    });
    if (workload.empty()) {
      fail(ErrorKind::Argument, "--filter matches no case; their names are like {}", example);
    }
  }
  return arguments.has("--shard") ? shard_of(workload, arguments.text("--shard")) : workload;
}

}  // namespace isobit::cli
