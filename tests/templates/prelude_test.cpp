// The prelude's error against float64, over every bf16 and f16 input. docs/language.md quotes it.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <bit>
#include <cfloat>

#include "support/float16.h"
#include "tests/common/host_tensors.h"
#include "tests/templates/formulas.h"

namespace isobit {
namespace {

using ::testing::ElementsAre;

std::vector<double> evaluate(std::string_view function, const std::vector<double>& inputs) {
  const std::string text =
      fmt::format("kernel k(x: f32[dyn N]) -> (y: f32[N]) {{ y[i] = {}(x[i]) }}", function);
  testing::HostTensors tensors(testing::program_from(text), {std::ssize(inputs)});
  return tensors.set("x", inputs).interpret().values("y");
}

// Every finite bf16 and f16 value, and f32 values with all their bits in use.
std::vector<double> finite_inputs() {
  std::vector<double> inputs;
  for (uint32_t bits = 0; bits <= 0xffff; ++bits) {
    inputs.push_back(bf16_to_float(bits));
    inputs.push_back(f16_to_float(bits));
    inputs.push_back(std::bit_cast<float>(bits * 0x9e3779b1));
  }
  std::erase_if(inputs, [](double x) { return !std::isfinite(x); });
  return inputs;
}

// The greatest error over the inputs from `least` up, in ulps of f32.
double worst_error(const std::vector<double>& inputs, const std::vector<double>& results,
                   double (*formula)(double), double least) {
  double worst = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const double exact = formula(inputs[i]);
    const bool overflows = std::abs(exact) > FLT_MAX && results[i] == exact * INFINITY;
    if (results[i] == exact) continue;
    if (inputs[i] < least || overflows || (std::isnan(exact) && std::isnan(results[i]))) continue;
    const double error = std::abs(results[i] - exact) / formulas::ulp(exact, DType::F32);
    if (std::isnan(error)) return INFINITY;
    worst = std::max(worst, error);
  }
  return worst;
}

struct Accuracy {
  const char* function;
  double (*formula)(double);
  double from_minus_two;
  double anywhere;
};

TEST(Prelude, IsWithinItsStatedError) {
  const Accuracy table[] = {
      {"exp", [](double x) { return std::exp(x); }, 2, 2},
      {"log", [](double x) { return std::log(x); }, 1, 1},
      {"round", [](double x) { return std::nearbyint(x); }, 0, 0},
      {"sigmoid", formulas::sigmoid, 3, 4.3},
      {"tanh", [](double x) { return std::tanh(x); }, 2.1, 2.1},
      {"erf", [](double x) { return std::erf(x); }, 2.9, 2.9},
      {"rsqrt", [](double x) { return 1 / std::sqrt(x); }, 1.5, 1.5},
      {"silu", formulas::silu, 3, 52},
      {"gelu", formulas::gelu, 21, 27'000},
      {"gelu_tanh", formulas::gelu_tanh, 7.6, 211},
  };
  const std::vector<double> inputs = finite_inputs();
  for (const Accuracy& row : table) {
    SCOPED_TRACE(row.function);
    const std::vector<double> results = evaluate(row.function, inputs);
    EXPECT_LE(worst_error(inputs, results, row.formula, -2), row.from_minus_two);
    EXPECT_LE(worst_error(inputs, results, row.formula, -INFINITY), row.anywhere);
  }
}

TEST(Prelude, HasTheRightLimits) {
  constexpr double kInf = INFINITY;
  const auto nan = ::testing::IsNan();
  const std::vector<double> inputs{-kInf, 0, kInf, NAN};
  EXPECT_THAT(evaluate("exp", inputs), ElementsAre(0, 1, kInf, nan));
  EXPECT_THAT(evaluate("log", inputs), ElementsAre(nan, -kInf, kInf, nan));
  EXPECT_THAT(evaluate("round", inputs), ElementsAre(-kInf, 0, kInf, nan));
  EXPECT_TRUE(std::signbit(evaluate("round", {-0.25})[0]));
  EXPECT_THAT(evaluate("sigmoid", inputs), ElementsAre(0, 0.5, 1, nan));
  EXPECT_THAT(evaluate("tanh", inputs), ElementsAre(-1, 0, 1, nan));
  EXPECT_THAT(evaluate("erf", inputs), ElementsAre(-1, 0, 1, nan));
  EXPECT_THAT(evaluate("relu", inputs), ElementsAre(0, 0, kInf, nan));
  EXPECT_THAT(evaluate("rsqrt", inputs), ElementsAre(nan, kInf, 0, nan));
  // -inf * 0 is NaN.
  for (const char* gated : {"silu", "gelu", "gelu_tanh"}) {
    EXPECT_THAT(evaluate(gated, inputs), ElementsAre(nan, 0, kInf, nan)) << gated;
  }
  for (const char* odd : {"tanh", "erf", "round"})
    EXPECT_TRUE(std::signbit(evaluate(odd, {-0.0})[0])) << odd;
}

}  // namespace
}  // namespace isobit
