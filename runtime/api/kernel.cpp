#include "isobit/kernel.h"

#include <unistd.h>

#include <algorithm>

#include "isobit/arguments.h"
#include "language/sizes.h"
#include "runtime/calls/call.h"
#include "runtime/loading/listings.h"
#include "runtime/loading/report.h"
#include "support/error.h"
#include "support/files.h"
#include "support/fork_barrier.h"
#include "support/ieee_arithmetic.h"
#include "support/text.h"
#include "templates/templates.h"

namespace isobit {
namespace {

constexpr int64_t kMaxSourceFileBytes = 4 << 20;
constexpr int64_t kUsualDynSize = 128;

template <typename Names>
std::string joined(const Names& names) {
  std::string text;
  for (const auto& name : names) text.append(text.empty() ? "" : ", ").append(name);
  return text;
}

language::Definition pick(std::vector<language::Definition> kernels, std::string_view name,
                          std::string_view origin) {
  if (kernels.empty()) fail(ErrorKind::Compile, "{} holds no kernel", origin);
  if (name.empty() && kernels.size() == 1) return std::move(kernels[0]);
  std::vector<std::string_view> names;
  for (language::Definition& kernel : kernels) {
    if (kernel.signature.name == name) return std::move(kernel);
    names.push_back(kernel.signature.name);
  }
  if (name.empty()) {
    fail(ErrorKind::Argument, "{} holds several kernels; name one of {}", origin, joined(names));
  }
  fail(ErrorKind::Argument, "{} has no kernel '{}'; it has {}", origin, name, joined(names));
}

bool exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }

// Whether the name is one of a kernel's own that can take a dtype, or else a size.
bool can_bind(const Signature& signature, const std::string& name, bool to_dtype) {
  const auto is_among = [&](const auto& names) { return std::ranges::count(names, name) > 0; };
  if (!to_dtype) return is_among(signature.static_sizes) || is_among(signature.dyn_sizes);
  return is_among(signature.type_parameters) ||
         std::ranges::any_of(signature.parameters, [&](const Parameter& parameter) {
           return parameter.name == name && parameter.type == "index";
         });
}

Bindings merged(const Signature& signature, Bindings all, const Bindings& more) {
  const auto add = [&](auto& values, const auto& added, bool to_dtype) {
    for (const auto& [name, value] : added) {
      if (!can_bind(signature, name, to_dtype)) {
        fail(ErrorKind::Argument, "{} has no {} named '{}': {}", signature.name,
             to_dtype ? "type" : "size", name, signature.text);
      }
      values[name] = value;
    }
  };
  add(all.sizes, more.sizes, false);
  for (const auto& [name, size] : more.sizes) language::check_size(signature.name, name, size);
  add(all.dtypes, more.dtypes, true);
  return all;
}

}  // namespace

Allocator::~Allocator() = default;

Kernel Kernel::from_source(std::string_view text, std::string_view name, std::string_view origin) {
  auto kernels = language::parse({std::string(origin), std::string(text)});
  return Kernel(std::make_shared<runtime::KernelState>(pick(std::move(kernels), name, origin),
                                                       Bindings(), std::nullopt));
}

Kernel Kernel::load(std::string_view name_or_path) {
  const std::string lower = lowercase(name_or_path);
  if (const auto shipped = templates::kernel_source(lower)) {
    return from_source(*shipped, lower, lower + ".kern");
  }
  std::string path(name_or_path);
  std::string name;
  if (const size_t colon = path.rfind(':'); colon != std::string::npos && !exists(path)) {
    name = path.substr(colon + 1);
    path.resize(colon);
  }
  if (path.find_first_of("./") == std::string::npos && !exists(path)) {
    fail(ErrorKind::Argument, "'{}' is neither a file nor a shipped kernel; those are {}",
         name_or_path, joined(templates::kernel_names()));
  }
  return from_source(read_text_file(path, kMaxSourceFileBytes), name, path);
}

std::vector<std::string> Kernel::shipped_names() {
  const auto names = templates::kernel_names();
  return {names.begin(), names.end()};
}

const Signature& Kernel::signature() const { return state_->definition().signature; }
const std::string& Kernel::source() const { return state_->definition().source->text; }
const Bindings& Kernel::bindings() const { return state_->bindings(); }

Kernel Kernel::with_bindings(const Bindings& bindings) const {
  return Kernel(std::make_shared<runtime::KernelState>(
      state_->definition(), merged(signature(), state_->bindings(), bindings), state_->forced()));
}

Kernel Kernel::with_schedule(std::string_view schedule) const {
  return Kernel(std::make_shared<runtime::KernelState>(state_->definition(), state_->bindings(),
                                                       codegen::parse_schedule(schedule)));
}

std::vector<TensorView> Kernel::outputs(std::span<const TensorView> inputs) const {
  const runtime::Binding binding = state_->bind(inputs);
  std::vector<TensorView> views;
  for (int i = 0; i < std::ssize(binding.views); ++i) {
    if (signature().parameters[i].role != Role::Output) continue;
    views.push_back(runtime::compact_view(*binding.program, i, binding.dyn, binding.device));
  }
  return views;
}

CallPlan Kernel::prepare(std::span<const TensorView> arguments) const {
  return runtime::Call::find(*state_, arguments)->plan();
}

size_t Kernel::workspace_bytes(std::span<const TensorView> arguments) const {
  return runtime::Call::find(*state_, arguments)->workspace_bytes();
}

void Kernel::launch(std::span<const TensorView> arguments, void* stream,
                    Workspace workspace) const {
  runtime::Call::find(*state_, arguments)->launch(arguments, stream, workspace);
}

void Kernel::launch(std::span<const TensorView> arguments, void* stream,
                    Allocator& allocator) const {
  runtime::Call::find(*state_, arguments)->launch(arguments, stream, allocator);
}

void check_arguments(const Kernel& kernel, std::span<const TensorView> arguments, void* stream) {
  runtime::Call::find(kernel.state(), arguments)->check(arguments, stream);
}

Bindings static_bindings(const Kernel& kernel, std::span<const TensorView> arguments) {
  const Bindings all = language::bind(runtime::definition_of(kernel), arguments, kernel.bindings());
  return runtime::without_dyn_sizes(all, kernel.signature());
}

std::vector<Artifact> Kernel::compile(const Bindings& bindings, std::string_view target,
                                      Emit emit) const {
  const ForkBarrier barrier;
  const IeeeArithmetic ieee;
  Bindings all = merged(signature(), state_->bindings(), bindings);
  for (const std::string& name : signature().dyn_sizes) all.sizes.emplace(name, kUsualDynSize);
  const runtime::Specialization specialization =
      runtime::specialize(state_->definition(), all, runtime::parse_sku(target));
  if (emit == Emit::Ir) return {{signature().name, language::to_string(specialization.program)}};
  const std::vector<int64_t> dyn = language::dyn_values(specialization.program, all);
  const codegen::Problem& problem = specialization.problem;
  const runtime::ScheduleChoice choice = state_->choose(specialization, dyn);
  if (emit == Emit::Report) {
    return {{signature().name, runtime::report(problem, choice.schedule, choice.origin, dyn)}};
  }
  return runtime::emit_steps(codegen::lower(problem, choice.schedule), problem.target, emit);
}

}  // namespace isobit
