// Runs a shipped kernel in the reference, and compares its outputs with a formula.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <numeric>

#include "language/definition.h"
#include "templates/templates.h"
#include "tests/common/host_tensors.h"
#include "tests/templates/formulas.h"

namespace isobit {

using Values = std::vector<double>;

// Allows for the f32 arithmetic before a kernel's last rounding, relative to what is summed.
inline constexpr double kF32Error = 2e-6;

// A shipped kernel on seeded random inputs.
class Trial {
 public:
  Trial(std::string_view name, DType dtype) : dtype_(dtype), name_(name) {}

  DType dtype() const { return dtype_; }

  void bind(const std::map<std::string, int64_t, std::less<>>& sizes,
            std::initializer_list<const char*> types = {"F"}) {
    Bindings bindings{sizes};
    for (const char* type : types) bindings.dtypes[type] = dtype_;
    language::Program program =
        testing::program_from(std::string(templates::kernel_source(name_).value()), bindings);
    std::vector<int64_t> dyn = language::dyn_values(program, bindings);
    tensors_.emplace(std::move(program), std::move(dyn));
  }

  Values get(std::string_view name) const { return tensors_->values(name); }

  // Both return the values as the tensor holds them.
  Values set(std::string_view name, const Values& values) {
    return tensors_->set(name, values).values(name);
  }
  // Spread evenly over [-reach, reach], in a scrambled order that depends on the name.
  Values spread(std::string_view name, double reach) {
    Values values = get(name);
    double phase = std::accumulate(name.begin(), name.end(), 0.0) / 100;
    for (size_t i = 0; i < values.size(); ++i) {
      phase = std::fmod(phase + std::numbers::phi * static_cast<double>(i + 1), 1);
      values[i] = (2 * phase - 1) * reach;
    }
    return set(name, values);
  }

  void run(MatrixUnit unit = MatrixUnit::Portable) { tensors_->interpret({.unit = unit}); }

  // Each element must be within its own rounding, plus `slack`, of the formula.
  struct Bounded {
    double value = 0;
    double slack = kF32Error * std::abs(value);
  };
  void expect_near(std::string_view name, const std::function<Bounded(int)>& formula) {
    const Values actual = get(name);
    ASSERT_FALSE(actual.empty());
    for (int i = 0; i < actual.size(); ++i) {
      const auto [value, slack] = formula(i);
      const double rounding =
          formulas::ulp(std::abs(value) + slack, tensors_->view(name).dtype) / 2;
      ASSERT_NEAR(actual[i], value, rounding + slack) << name << " at " << i;
    }
  }

 private:
  DType dtype_;
  std::string_view name_;
  std::optional<testing::HostTensors> tensors_;
};

// The sum of a[i] * b[i], and a bound on the error of an f32 sum or a matrix unit.
inline Trial::Bounded inner_product(const double* a, const double* b, int count) {
  Trial::Bounded result;
  for (int i = 0; i < count; ++i) {
    result.value += a[i] * b[i];
    result.slack += kF32Error * std::abs(a[i] * b[i]);
  }
  return result;
}

// By the kernel's name.
using Checks = std::map<std::string_view, std::function<void(Trial&)>>;

// Those of the decode step's kernels.
Checks decode_checks();
Checks packing_checks();
// Those of the kernels around a served step's products and attention.
Checks step_checks();

}  // namespace isobit
