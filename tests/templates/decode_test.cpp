// The decode step's kernels as float64 formulas, which kernels_test.cpp runs.
#include "tests/templates/kernel_trial.h"

namespace isobit {
namespace {

constexpr int kT = 2;
constexpr int kH = 44;
constexpr int kHeads = 6;
constexpr int kKvHeads = 2;
constexpr int kD = 12;

// Large enough to show in the result.
double set_eps(Trial& trial) { return trial.set("eps", {0.25}).front(); }

Values normalized(const Values& x, const Values& weight, double eps) {
  const int width = static_cast<int>(weight.size());
  Values y(x.size());
  for (int i = 0; i < x.size(); ++i) {
    const double* row = &x[i - i % width];
    y[i] = x[i] * weight[i % width] / std::sqrt(inner_product(row, row, width).value / width + eps);
  }
  return y;
}

void rms_norm(Trial& trial) {
  trial.bind({{"T", kT}, {"H", kH}});
  const Values y = normalized(trial.spread("x", 3), trial.spread("weight", 2), set_eps(trial));
  trial.run();
  trial.expect_near("y", [&](int i) { return Trial::Bounded{y[i]}; });
}

void add_rms_norm(Trial& trial) {
  trial.bind({{"T", kT}, {"H", kH}});
  const Values x = trial.spread("x", 3);
  const Values residual = trial.spread("residual", 5);
  const Values weight = trial.spread("weight", 2);
  const double eps = set_eps(trial);
  trial.run();
  trial.expect_near("total", [&](int i) { return Trial::Bounded{x[i] + residual[i]}; });
  const Values y = normalized(trial.get("total"), weight, eps);
  trial.expect_near("y", [&](int i) { return Trial::Bounded{y[i]}; });
}

void rotation(Trial& trial, bool with_norm) {
  trial.bind({{"T", kT}, {"N", kHeads}, {"KV", kKvHeads}, {"D", kD}}, {"F", "A"});
  const Values cos = trial.spread("cos", 1);
  const Values sin = trial.spread("sin", 1);
  for (const std::string name : {"q", "k"}) {
    Values x = trial.spread(name, 3);
    if (with_norm) x = normalized(x, trial.spread(name + "_weight", 2), set_eps(trial));
    trial.run();
    trial.expect_near(name + "_out", [&](int i) {
      const size_t angle = i / (x.size() / kT) * kD + i % kD;
      const std::array pair{x[i], i % kD < kD / 2 ? -x[i + kD / 2] : x[i - kD / 2]};
      const std::array turn{cos[angle], sin[angle]};
      return inner_product(pair.data(), turn.data(), 2);
    });
  }
}

void decode_attention(Trial& trial) {
  constexpr int kL = 70;
  constexpr double kSlack = 1e-5;
  trial.bind({{"T", kT}, {"N", kHeads}, {"KV", kKvHeads}, {"D", kD}, {"L", kL}}, {"F", "M"});
  const Values q = trial.spread("q", 2);
  const std::array keys{trial.spread("k_cache", 2), trial.spread("k_new", 2)};
  const std::array values{trial.spread("v_cache", 1), trial.spread("v_new", 1)};
  Values mask = trial.spread("mask", 2);
  for (int l = 0; l < kL; l += 3) mask[l] = l % 2 == 0 ? -65504 : -HUGE_VAL;
  mask = trial.set("mask", mask);
  trial.run();
  trial.expect_near("y", [&](int i) {
    const int head = i / kD;
    const int kv_head = head / (kHeads / kKvHeads);
    double total = 0;
    double mass = 0;
    for (int l = 0; l <= kL; ++l) {
      const int at = (l < kL ? kv_head * kL + l : kv_head) * kD;
      const double score = inner_product(&q[i - i % kD], &keys[l / kL][at], kD).value;
      const double weight = std::exp(score / std::sqrt(kD) + mask[head / kHeads * (kL + 1) + l]);
      total += weight * values[l / kL][at + i % kD];
      mass += weight;
    }
    return Trial::Bounded{total / mass, kSlack};
  });
}

// Two rows at the end of two segments, in pages that lie in reverse order.
void attention(Trial& trial) {
  constexpr int kPage = 8;
  constexpr int kPages = 66;
  constexpr int kKeys = kPage * kPages - 3;
  // A weight is off by half an ulp of bf16, and by half a step of the exponent's grid.
  constexpr double kWeightError = 0x1p-8 + 0x1p-11;
  trial.bind({{"T", 2},
              {"N", kHeads},
              {"KV", kKvHeads},
              {"D", kD},
              {"P", kPages},
              {"PAGE", kPage},
              {"B", 1},
              {"W", kPages}});
  const Values q = trial.spread("q", 2);
  const Values keys = trial.spread("k_cache", 2);
  const Values values = trial.spread("v_cache", 1);
  Values table(kPages);
  std::iota(table.rbegin(), table.rend(), 0);
  trial.set("block_table", table);
  trial.set("kv_lengths", {kKeys});
  trial.set("query_starts", {0, 2});
  trial.run(MatrixUnit::Hopper);
  trial.expect_near("y", [&](int i) {
    const int row = i / kD;
    double total = 0;
    double mass = 0;
    for (int key = 0; key < kKeys - 1 + row / kHeads; ++key) {
      const int slot = (kPages - 1 - key / kPage) * kPage + key % kPage;
      const int at = (slot * kKvHeads + row % kHeads / (kHeads / kKvHeads)) * kD;
      const double weight = std::exp(inner_product(&q[row * kD], &keys[at], kD).value);
      total += weight * values[at + i % kD];
      mass += weight;
    }
    return Trial::Bounded{total / mass, kWeightError};
  });
}

void gemm_add(Trial& trial) {
  constexpr int kN = 5;
  trial.bind({{"M", kT}, {"K", kH}, {"N", kN}});
  const Values a = trial.spread("a", 1);
  const Values b = trial.spread("b", 1);
  const Values residual = trial.spread("residual", 4);
  trial.run(MatrixUnit::Hopper);
  trial.expect_near("c", [&](int i) {
    const auto [value, slack] = inner_product(&a[i / kN * kH], &b[i % kN * kH], kH);
    return Trial::Bounded{value + residual[i], slack + kF32Error * std::abs(residual[i])};
  });
}

void swiglu_mlp(Trial& trial) {
  constexpr int kI = 9;
  trial.bind({{"T", kT}, {"H", kH}, {"I", kI}});
  const Values x = trial.spread("x", 1);
  const Values w13 = trial.spread("w13", 1);
  const Values w2 = trial.spread("w2", 1);
  const Values residual = trial.spread("residual", 4);
  trial.run(MatrixUnit::Hopper);
  trial.expect_near("y", [&](int at) {
    Trial::Bounded y{residual[at]};
    for (int i = 0; i < kI; ++i) {
      const auto gate = inner_product(&x[at - at % kH], &w13[i * kH], kH);
      const auto up = inner_product(&x[at - at % kH], &w13[(kI + i) * kH], kH);
      const double act = formulas::silu(gate.value) * up.value;
      const double act_slack =
          formulas::ulp(act, trial.dtype()) +
          2 * (gate.slack * std::abs(up.value) + up.slack * std::abs(gate.value));
      y.value += act * w2[at % kH * kI + i];
      y.slack += act_slack * std::abs(w2[at % kH * kI + i]);
    }
    return y;
  });
}

}  // namespace

Checks decode_checks() {
  return {
      {"add_rms_norm", add_rms_norm}, {"decode_attention", decode_attention},
      {"gemm_add", gemm_add},         {"qk_norm_rope", [](Trial& trial) { rotation(trial, true); }},
      {"rms_norm", rms_norm},         {"rope", [](Trial& trial) { rotation(trial, false); }},
      {"swiglu_mlp", swiglu_mlp},     {"attention", attention}};
}

}  // namespace isobit
