// A kernel with random arguments and the reference's results, to hold compiled code against.
#pragma once

#include <gtest/gtest.h>

#include <map>
#include <string>
#include <vector>

#include "runtime/calls/specialization.h"
#include "runtime/devices/device.h"

namespace isobit::testing {

// How a tensor lies in its memory.
enum class Placing {
  Compact,
  Shifted,     // One element past an aligned address.
  Padded,      // Rows are 3 elements longer than they need be.
  Transposed,  // The first axis is the contiguous one.
  Reversed,    // Every stride is negative.
  Broadcast,   // The first stride is 0. A tensor that is written stays compact.
  Pitched,     // Each row starts at a multiple of 16 elements, after a gap.
};
inline constexpr int kPlacings = 7;

struct TrialOptions {
  Placing placing = Placing::Compact;
  std::map<std::string, Placing> placings;  // For the tensors that differ.
  int64_t index_limit = 8;                  // Indices run from -2 to one past this.
  // The elements of some compact tensors of integers.
  std::map<std::string, std::vector<int64_t>> integers;
  bool special_floats = true;  // NaNs, infinities, zeros and subnormals appear.
  uint64_t seed = 1;
  int exponent = 0;  // Ordinary floats are scaled by 2 to this power.
  // Whatever the device's own. Under the portable unit a dot is a Map stage too.
  MatrixUnit unit = MatrixUnit::Portable;
};

// `kernel` is a shipped name or source text.
language::Definition parse_kernel(std::string_view kernel);
// Reads "T=3 F=bf16".
Bindings parse_bindings(std::string_view text);

class Trial {
 public:
  Trial(std::string_view kernel, std::string_view bindings, const TrialOptions& options = {});

  codegen::Problem problem(const Target& target) const;
  const std::vector<int64_t>& dyn() const { return dyn_; }

  // Whether every byte of every argument's memory, gaps included, ends up as the reference's does.
  ::testing::AssertionResult agrees(runtime::Device& device, const codegen::Problem& problem,
                                    const codegen::Schedule& schedule) const;
  // The same, under the default schedule or, if there is one, with `knobs` in every stage.
  ::testing::AssertionResult agrees(runtime::Device& device, std::string_view knobs = {}) const;

 private:
  struct Argument {
    TensorView view;    // With no data.
    int64_t first = 0;  // The offset in bytes of the element at index 0.
    std::vector<std::byte> before;
    std::vector<std::byte> expected;

    TensorView in(std::byte* memory) const;
  };

  MatrixUnit unit_;
  language::Program program_;
  std::vector<int64_t> dyn_;
  std::vector<Argument> arguments_;
};

}  // namespace isobit::testing
