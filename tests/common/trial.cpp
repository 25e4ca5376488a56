#include "tests/common/trial.h"

#include <cmath>
#include <limits>
#include <random>

#include "reference/reference.h"
#include "runtime/loading/pipeline.h"
#include "support/arithmetic.h"
#include "support/error.h"
#include "support/float16.h"
#include "support/text.h"
#include "templates/templates.h"
#include "tuner/checking/inputs.h"

namespace isobit::testing {
namespace {

// Devices align allocations so, and the emulator puts a guard page at the next such boundary.
constexpr int64_t kAllocationUnit = 256;

// Sets the strides, and returns the offset of index 0 and the size of the memory, in elements.
std::pair<int64_t, int64_t> place(TensorView& view, Placing placing, Role role) {
  int64_t size = 1;
  int64_t first = placing == Placing::Shifted ? 1 : 0;
  for (int i = 0; i < view.rank; ++i) {
    const int axis = placing == Placing::Transposed ? i : view.rank - 1 - i;
    const int64_t length = std::max<int64_t>(view.shape[axis], 1);
    view.strides[axis] = placing == Placing::Reversed ? -size : size;
    if (placing == Placing::Reversed) first += (length - 1) * size;
    size *= length + (placing == Placing::Padded && i == 0 ? 3 : 0);
    if (placing == Placing::Pitched && i == 0 && view.rank > 1) size = round_up(size + 1, 16);
  }
  if (placing == Placing::Broadcast && role == Role::Input) view.strides[0] = 0;
  return {first, size + (placing == Placing::Shifted ? 1 : 0)};
}

uint64_t random_element(std::mt19937_64& random, const language::Tensor& tensor,
                        const TrialOptions& options) {
  using Limits = std::numeric_limits<double>;
  constexpr double kSpecial[] = {
      0.0, -0.0, 1e-40, -1e-7, 6e4, -3e38, Limits::infinity(), -200, Limits::quiet_NaN()};
  if (tensor.is_index) return random() % (options.index_limit + 4) - 2;
  if (tensor.encoding != language::Encoding::Plain) {
    const auto odd = options.special_floats ? tuner::Oddities::Everywhere : tuner::Oddities::Finite;
    const bool is_odd = options.special_floats || random() % 8 == 0;
    return tuner::encoded_element(tensor.encoding, random(), is_odd ? odd : tuner::Oddities::None);
  }
  if (class_of(tensor.dtype) != DTypeClass::Float) return random() >> (random() % 64);
  if (options.special_floats && random() % 64 == 0) {
    return double_to_bits(kSpecial[random() % std::size(kSpecial)], tensor.dtype);
  }
  // Magnitudes that differ make a sum's order show in its bits.
  const double value = static_cast<double>(static_cast<int64_t>(random())) * 0x1p-63;
  const int exponent = static_cast<int>(random() % 8) - 4 + options.exponent;
  return double_to_bits(std::ldexp(value, exponent), tensor.dtype);
}

}  // namespace

language::Definition parse_kernel(std::string_view kernel) {
  const std::string_view text = templates::kernel_source(kernel).value_or(kernel);
  return language::parse({"<test>", std::string(text)}).front();
}

Bindings parse_bindings(std::string_view text) {
  Bindings bindings;
  for (const std::string_view word : split(text, ' ')) {
    if (word.empty()) continue;
    const auto parts = split(word, '=');
    if (const auto size = parse_integer(parts.at(1))) {
      bindings.sizes.emplace(parts[0], *size);
    } else {
      bindings.dtypes.emplace(parts[0], parse_dtype(parts[1]).value());
    }
  }
  return bindings;
}

TensorView Trial::Argument::in(std::byte* memory) const {
  TensorView placed = view;
  placed.data = memory + first;
  return placed;
}

Trial::Trial(std::string_view kernel, std::string_view bindings, const TrialOptions& options)
    : unit_(options.unit) {
  const language::Definition definition = parse_kernel(kernel);
  const Bindings bound = language::bind(definition, {}, parse_bindings(bindings));
  program_ = language::specialize(definition, bound);
  dyn_ = language::dyn_values(program_, bound);

  std::mt19937_64 random(options.seed);
  std::vector<TensorView> views;
  arguments_.reserve(program_.tensors.size());
  for (const language::Tensor& tensor : program_.tensors) {
    Argument& argument = arguments_.emplace_back();
    argument.view = runtime::compact_view(program_, static_cast<int>(views.size()), dyn_);
    const auto own = options.placings.find(tensor.name);
    const auto [first, elements] = place(
        argument.view, own == options.placings.end() ? options.placing : own->second, tensor.role);
    const int size = size_of(tensor.dtype);
    // The tensor lies as near the end of its allocation as its alignment lets it.
    const int64_t used = round_up(elements * size, 16);
    argument.before.resize(round_up(used, kAllocationUnit));
    argument.first = std::ssize(argument.before) - used + first * size;
    for (size_t at = 0; at < argument.before.size(); at += size) {
      store_bits(&argument.before[at], tensor.dtype, random_element(random, tensor, options));
    }
    if (const auto given = options.integers.find(tensor.name); given != options.integers.end()) {
      for (size_t i = 0; i < given->second.size(); ++i) {
        store_bits(&argument.before.at(argument.first + i * size), tensor.dtype, given->second[i]);
      }
    }
    argument.expected = argument.before;
    views.push_back(argument.in(argument.expected.data()));
  }
  reference::interpret(program_, views, dyn_, {.unit = unit_});
}

codegen::Problem Trial::problem(const Target& target) const {
  std::vector<codegen::Layout> layouts;
  layouts.reserve(arguments_.size());
  for (const Argument& argument : arguments_) {
    alignas(16) std::byte aligned[16];
    TensorView view = argument.view;
    view.data = aligned + argument.first % 16;
    layouts.push_back(runtime::layout_of(view));
  }
  Target own = target;
  own.unit = unit_;
  return codegen::make_problem(program_, std::move(layouts), own);
}

::testing::AssertionResult Trial::agrees(runtime::Device& device, const codegen::Problem& problem,
                                         const codegen::Schedule& schedule) const {
  const runtime::Pipeline pipeline(device, problem, schedule);
  std::vector<runtime::Buffer> buffers;
  std::vector<TensorView> views;
  for (const Argument& argument : arguments_) {
    const runtime::Buffer& buffer = buffers.emplace_back(device, argument.before.size());
    device.upload(buffer.data(), argument.before.data(), buffer.bytes(), nullptr);
    views.push_back(argument.in(buffer.data()));
  }
  const runtime::Buffer workspace(device, pipeline.workspace_bytes(dyn_) + 1);
  device.fill(workspace.data(), 0x7f, workspace.bytes(), nullptr);
  pipeline.run(views, dyn_, workspace.data(), nullptr);

  for (size_t i = 0; i < arguments_.size(); ++i) {
    const Argument& argument = arguments_[i];
    const DType dtype = argument.view.dtype;
    std::vector<std::byte> found(argument.expected.size());
    device.download(found.data(), buffers[i].data(), found.size(), nullptr);
    for (int64_t at = 0; at < std::ssize(found); at += size_of(dtype)) {
      const uint64_t got = load_bits(&found[at], dtype);
      const uint64_t wanted = load_bits(&argument.expected[at], dtype);
      if (same_value(got, wanted, dtype)) continue;
      return ::testing::AssertionFailure() << fmt::format(
                 "{} on {} under '{}': {} has {:#x} at offset {}, and the reference {:#x}",
                 program_.name, problem.target.name, codegen::to_string(schedule),
                 program_.tensors[i].name, got, (at - argument.first) / size_of(dtype), wanted);
    }
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult Trial::agrees(runtime::Device& device, std::string_view knobs) const {
  const codegen::Problem own = problem(device.target());
  if (knobs.empty()) return agrees(device, own, codegen::default_schedule(own, dyn_));
  const codegen::StageSchedule stage = codegen::parse_schedule(fmt::format("map {}", knobs))[0];
  return agrees(device, own, codegen::Schedule(own.plan.stages.size(), stage));
}

}  // namespace isobit::testing
