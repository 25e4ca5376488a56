// Each shipped kernel against a float64 formula. The reference shares the parser and the prelude
// with the compiler, so only a test like this one can catch their faults.
#include <gmock/gmock.h>

#include "tests/templates/kernel_trial.h"

namespace isobit {
namespace {

// In a table of 5 rows, kIndices name kRows. -1 is none.
const Values kIndices{4, -1, 0, -5, 5, -6, 2, 2};
constexpr std::array kRows{4, 4, 0, 0, -1, -1, 2, 2};

Values gathered(const Values& table) {
  const size_t width = table.size() / 5;
  Values result;
  for (const int row : kRows) {
    for (size_t k = 0; k < width; ++k) result.push_back(row < 0 ? 0 : table[row * width + k]);
  }
  return result;
}

void gather(Trial& trial) {
  trial.bind({{"M", 8}, {"P", 5}, {"K", 7}});
  trial.set("row", kIndices);
  trial.run();
  EXPECT_EQ(trial.get("y"), gathered(trial.get("x")));
}

void gather_spec_extras(Trial& trial) {
  trial.bind({{"M", 8}, {"P", 5}, {"K", 3}, {"H", 7}});
  trial.set("row", kIndices);
  trial.run();
  for (const std::string name : {"topk_p", "topk_index", "output_tokens", "hidden_states"}) {
    EXPECT_EQ(trial.get(name + "_out"), gathered(trial.get(name))) << name;
  }
}

void scatter(Trial& trial) {
  constexpr int kK = 7;
  trial.bind({{"M", 8}, {"P", 5}, {"K", kK}});
  trial.set("row", kIndices);
  const Values x = trial.get("x");
  Values expected = trial.get("buffer");
  for (int m = 0; m < kRows.size(); ++m) {
    if (kRows[m] >= 0) std::copy_n(&x[m * kK], kK, &expected[kRows[m] * kK]);
  }
  trial.run();
  EXPECT_EQ(trial.get("buffer"), expected);
}

// Pads 3 by 5 matrices to 4 by 8.
void expect_padded(Trial& trial, int matrices) {
  const Values x = trial.get("x");
  Values expected(matrices * 4 * 8);
  for (int row = 0; row < matrices * 3; ++row) {
    std::copy_n(&x[row * 5], 5, &expected[(row / 3 * 4 + row % 3) * 8]);
  }
  trial.run();
  EXPECT_EQ(trial.get("y"), expected);
}

void pad(Trial& trial) {
  trial.bind({{"R", 3}, {"C", 5}, {"R2", 4}, {"C2", 8}});
  expect_padded(trial, 1);
}

void pad3(Trial& trial) {
  trial.bind({{"E", 2}, {"R", 3}, {"C", 5}, {"R2", 4}, {"C2", 8}});
  expect_padded(trial, 2);
}

// `error` is the activation's own, relative, for inputs down to -9.
auto gated(double (*activation)(double), double error) {
  return [=](Trial& trial) {
    constexpr int kD = 333;
    trial.bind({{"T", 5}, {"D", kD}});
    const Values x = trial.spread("x", 9);
    trial.run();
    trial.expect_near("y", [&](int i) {
      const double* row = &x[i / kD * 2 * kD];
      const double value = activation(row[i % kD]) * row[kD + i % kD];
      return Trial::Bounded{value, error * std::abs(value) + 1e-38};
    });
  };
}

void swigluoai_and_mul(Trial& trial) {
  trial.bind({{"T", 5}, {"D", 333}});
  const Values x = trial.spread("x", 9);
  trial.run();
  trial.expect_near(
      "y", [&](int i) { return Trial::Bounded{formulas::swigluoai(x[2 * i], x[2 * i + 1])}; });
}

void sigmoid_mul(Trial& trial) {
  trial.bind({{"T", 5}, {"H", 3}, {"D", 37}});
  const Values x = trial.spread("x", 4);
  const Values gate = trial.spread("gate", 12);
  trial.run();
  trial.expect_near("x", [&](int i) { return Trial::Bounded{x[i] * formulas::sigmoid(gate[i])}; });
}

void fused_gate_sigmoid_mul_add(Trial& trial) {
  constexpr int kH = 201;
  trial.bind({{"T", 7}, {"H", kH}});
  const Values x = trial.spread("x", 1);
  const Values w = trial.spread("w", 0.25);
  const Values shared = trial.spread("shared", 2);
  const Values y = trial.spread("y", 2);
  trial.run();
  trial.expect_near("y", [&](int i) {
    const auto [logit, slack] = inner_product(&x[i / kH * kH], w.data(), kH);
    return Trial::Bounded{y[i] + formulas::sigmoid(logit) * shared[i],
                          (slack + kF32Error) * std::abs(shared[i])};
  });
}

void gemm(Trial& trial) {
  constexpr int kK = 100;
  constexpr int kN = 9;
  trial.bind({{"M", 5}, {"K", kK}, {"N", kN}});
  const Values a = trial.spread("a", 2);
  const Values b = trial.spread("b", 2);
  for (const MatrixUnit unit : {MatrixUnit::Portable, MatrixUnit::Hopper}) {
    trial.run(unit);
    trial.expect_near("c",
                      [&](int i) { return inner_product(&a[i / kN * kK], &b[i % kN * kK], kK); });
  }
}

// `names` are those of the kernel's tensors, in order.
void expect_layer(Trial& trial, const std::array<const char*, 6>& names) {
  constexpr int kE = 4;
  constexpr int kH = 40;
  constexpr int kI = 24;
  trial.bind({{"T", 4}, {"S", 2}, {"E", kE}, {"H", kH}, {"I", kI}});
  const Values x = trial.spread(names[0], 1);
  const Values w13 = trial.spread(names[1], 1);
  const Values w2 = trial.spread(names[2], 1);
  const Values weight = trial.spread(names[3], 1);
  const Values expert = trial.set(names[4], {0, 3, 2, 2, -1, 1, 4, -2});
  // The kernel rounds the activation and each slot's part, by up to half an ulp each.
  const auto rounding = [&](double value) {
    return formulas::ulp(value, trial.dtype()) / 2 + kF32Error * (1 + std::abs(value));
  };
  const auto part = [&](int slot, int h) {
    const int e = static_cast<int>(expert[slot]);
    Trial::Bounded sum;
    if (e < 0 || e >= kE) return sum;
    for (int i = 0; i < kI; ++i) {
      const auto project = [&](int row) {
        return inner_product(&x[slot / 2 * kH], &w13[(e * 2 * kI + row) * kH], kH).value;
      };
      const double act = formulas::silu(project(i)) * project(kI + i);
      const double factor = weight[slot] * w2[(e * kH + h) * kI + i];
      sum.value += act * factor;
      sum.slack += rounding(act) * std::abs(factor);
    }
    return Trial::Bounded{sum.value, sum.slack + rounding(sum.value)};
  };
  for (const MatrixUnit unit : {MatrixUnit::Portable, MatrixUnit::Hopper}) {
    trial.run(unit);
    trial.expect_near(names[5], [&](int i) {
      const Trial::Bounded first = part(i / kH * 2, i % kH);
      const Trial::Bounded second = part(i / kH * 2 + 1, i % kH);
      return Trial::Bounded{first.value + second.value, first.slack + second.slack};
    });
  }
}

void moe(Trial& trial) { expect_layer(trial, {"x", "w13", "w2", "weight", "expert", "y"}); }

// tests/python has a formula for each of its options.
void fused_experts(Trial& trial) {
  expect_layer(trial, {"hidden_states", "w1", "w2", "topk_weights", "topk_ids", "out"});
}

// Quantisation moves each value by up to 1/16 of itself, so the bound is on the whole row: as the
// errors are independent, it is off by about 2.7% for each of the three that meet in a product.
void moe_fp8(Trial& trial) {
  constexpr int kE = 3;
  constexpr int kH = 200;
  constexpr int kI = 136;
  trial.bind({{"T", 3}, {"S", 2}, {"E", kE}, {"H", kH}, {"I", kI}});
  const auto dequantised = [&](const std::string& name, int rows, int depth) {
    Values values = trial.spread(name, 448);
    const Values scales = trial.spread(name + "_scale", 1e-3);
    for (int i = 0; i < std::ssize(values); ++i) {
      const int block_row = i / depth / rows * ((rows + 127) / 128) + i / depth % rows / 128;
      values[i] *= scales[block_row * ((depth + 127) / 128) + i % depth / 128];
    }
    return values;
  };
  const Values x = trial.spread("x", 1);
  const Values w13 = dequantised("w13", 2 * kI, kH);
  const Values w2 = dequantised("w2", kH, kI);
  const Values weight = trial.spread("weight", 1);
  const Values expert = trial.set("expert", {0, 2, 1, 1, -1, 2});
  Values exact(x.size());
  for (int slot = 0; slot < std::ssize(expert); ++slot) {
    const int e = static_cast<int>(expert[slot]);
    const auto project = [&](int row) {
      return inner_product(&x[slot / 2 * kH], &w13[(e * 2 * kI + row) * kH], kH).value;
    };
    for (int i = 0; e >= 0 && i < kI; ++i) {
      const double act = weight[slot] * formulas::silu(project(i)) * project(kI + i);
      for (int h = 0; h < kH; ++h) exact[slot / 2 * kH + h] += act * w2[(e * kH + h) * kI + i];
    }
  }
  for (const MatrixUnit unit : {MatrixUnit::Portable, MatrixUnit::Hopper, MatrixUnit::Cdna3}) {
    trial.run(unit);
    Values error = trial.get("y");
    std::ranges::transform(error, exact, error.begin(), std::minus());
    const auto norm = [](const double* row) {
      return std::sqrt(inner_product(row, row, kH).value);
    };
    for (size_t row = 0; row < exact.size(); row += kH) {
      EXPECT_LT(norm(&error[row]), 0.07 * norm(&exact[row])) << name_of(unit);
    }
  }
}

// The positions of the `count` highest scores, best first, and ties to the lower one.
std::vector<int> best(const Values& scores, int count) {
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return scores[a] > scores[b]; });
  order.resize(count);
  return order;
}

struct Routing {
  int experts, k, sigmoid, renormalize, groups, top_groups;
  double bias, scale;
};

// Appends one token's experts and weights.
void route_token(const Routing& routing, Values scores, const Values& bias, Values& experts,
                 Values& weights) {
  for (double& score : scores)
    score = routing.sigmoid != 0 ? formulas::sigmoid(score) : std::exp(score);
  const double total =
      routing.sigmoid != 0 ? 1 : std::accumulate(scores.begin(), scores.end(), 0.0);
  Values biased(scores.size());
  for (size_t e = 0; e < scores.size(); ++e) biased[e] = scores[e] / total + bias[e];

  const int width = routing.experts / routing.groups;
  Values group_scores;
  for (int g = 0; g < routing.groups; ++g) {
    const Values group(biased.begin() + g * width, biased.begin() + (g + 1) * width);
    const std::vector<int> two = best(group, 2);
    group_scores.push_back(group[two[0]] + (routing.bias != 0 ? group[two[1]] : 0));
  }
  Values allowed(scores.size(), -INFINITY);
  for (const int g : best(group_scores, routing.top_groups)) {
    std::copy_n(&biased[g * width], width, &allowed[g * width]);
  }

  const std::vector<int> chosen = best(allowed, routing.k);
  double chosen_total = 0;
  for (const int e : chosen) chosen_total += scores[e];
  for (const int e : chosen) {
    experts.push_back(e);
    weights.push_back(scores[e] / (routing.renormalize != 0 ? chosen_total : total) *
                      routing.scale);
  }
}

void route(Trial& trial) {
  constexpr int kTokens = 6;
  for (const Routing& routing : {
           Routing{8, 2, 0, 1, 1, 1, 0, 1},         // Mixtral, Qwen and gpt-oss
           Routing{64, 8, 0, 0, 1, 1, 0, 1},        // OLMoE
           Routing{160, 6, 0, 0, 8, 3, 0, 16},      // DeepSeek-V2
           Routing{256, 8, 1, 1, 8, 4, 2, 2.5},     // DeepSeek-V3
           Routing{96, 8, 1, 1, 1, 1, 0.2, 2.827},  // GLM and Kimi
           Routing{16, 1, 1, 0, 1, 1, 0, 1},        // Llama 4
       }) {
    const int count = routing.experts;
    trial.bind({{"T", kTokens},
                {"E", count},
                {"K", routing.k},
                {"SIGMOID", routing.sigmoid},
                {"BIASED", routing.bias != 0},
                {"RENORMALIZE", routing.renormalize},
                {"G", routing.groups},
                {"TOP_G", routing.top_groups}},
               {"F", "B"});
    trial.set("scale", {routing.scale});
    const Values bias = trial.spread("bias", routing.bias);
    // The first token's logits are all equal, and the second's have many ties.
    Values logits = trial.spread("logits", 4);
    for (int e = 0; e < 2 * count; ++e) logits[e] = e < count ? 1 : std::round(logits[e]);
    trial.set("logits", logits);
    Values experts;
    Values weights;
    for (auto row = logits.begin(); row != logits.end(); row += count) {
      route_token(routing, {row, row + count}, bias, experts, weights);
    }
    trial.run();
    EXPECT_EQ(trial.get("expert"), experts);
    trial.expect_near("weight", [&](int i) { return Trial::Bounded{weights[i]}; });

    for (int e = 0; e < 2 * count; e += e < count ? 1 : 3) logits[e] = NAN;
    trial.set("logits", logits);
    trial.run();
    EXPECT_THAT(trial.get("expert"),
                ::testing::Each(::testing::AllOf(::testing::Ge(0), ::testing::Lt(count))));
  }
}

void linear(Trial& trial) {
  constexpr int kK = 19;
  constexpr int kN = 5;
  trial.bind({{"T", 3}, {"K", kK}, {"N", kN}});
  const Values x = trial.spread("x", 1);
  const Values w = trial.spread("w", 1);
  trial.run(MatrixUnit::Hopper);
  trial.expect_near("y",
                    [&](int i) { return inner_product(&x[i / kN * kK], &w[i % kN * kK], kK); });
}

void router_logits(Trial& trial) {
  constexpr int kH = 19;
  constexpr int kE = 5;
  trial.bind({{"T", 3}, {"H", kH}, {"E", kE}});
  const Values x = trial.spread("x", 1);
  const Values w = trial.spread("w", 1);
  trial.run();
  trial.expect_near("logits",
                    [&](int i) { return inner_product(&x[i / kE * kH], &w[i % kE * kH], kH); });
}

void split_words(Trial& trial) {
  trial.bind({{"E", 1}, {"N", 1}, {"K", 11}, {"B", 7}}, {});
  trial.set("words", {-0x789abcdf, 0x7777'7cba});
  trial.run();
  EXPECT_EQ(trial.get("y"), (Values{0x21, 0x43, 0x65, 0x87, 0xba, 0x0c, 0}));
}

// With options, tests/python/test_pack.py holds it to each format's formula.
void unpack(Trial& trial) {
  trial.bind({{"E", 2}, {"N", 3}, {"K", 7}});
  const Values w = trial.spread("w", 1);
  trial.run();
  EXPECT_EQ(trial.get("y"), w);
}

class ShippedKernel : public ::testing::TestWithParam<std::string_view> {};

TEST_P(ShippedKernel, MatchesItsFormula) {
  Checks checks{{"fused_experts", fused_experts},
                {"fused_gate_sigmoid_mul_add", fused_gate_sigmoid_mul_add},
                {"gather", gather},
                {"gather_spec_extras", gather_spec_extras},
                {"gelu_and_mul", gated(formulas::gelu, 3e-4)},
                {"gelu_tanh_and_mul", gated(formulas::gelu_tanh, 2e-5)},
                {"gemm", gemm},
                {"linear", linear},
                {"moe", moe},
                {"moe_fp8", moe_fp8},
                {"pad", pad},
                {"pad3", pad3},
                {"route", route},
                {"router_logits", router_logits},
                {"scatter", scatter},
                {"sigmoid_mul", sigmoid_mul},
                {"silu_and_mul", gated(formulas::silu, kF32Error)},
                {"split_words", split_words},
                {"swigluoai_and_mul", swigluoai_and_mul},
                {"unpack", unpack}};
  checks.merge(decode_checks());
  checks.merge(packing_checks());
  checks.merge(step_checks());
  ASSERT_TRUE(checks.contains(GetParam())) << "every shipped kernel needs a formula here";
  for (const DType dtype : {DType::BF16, DType::F16, DType::F32}) {
    SCOPED_TRACE(name_of(dtype));
    Trial trial(GetParam(), dtype);
    checks.at(GetParam())(trial);
  }
}

TEST_P(ShippedKernel, IsNamedAsItsFileAndHasASummary) {
  const auto kernels = language::parse({"", std::string(*templates::kernel_source(GetParam()))});
  ASSERT_EQ(kernels.size(), 1);
  EXPECT_EQ(kernels[0].signature.name, GetParam());
  EXPECT_THAT(kernels[0].signature.summary, ::testing::EndsWith("."));
}

INSTANTIATE_TEST_SUITE_P(All, ShippedKernel, ::testing::ValuesIn(templates::kernel_names()),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace isobit
