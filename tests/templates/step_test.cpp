// The kernels around a served step's products and attention as float64 formulas, which
// kernels_test.cpp runs. tests/python has formulas for their options.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "tests/templates/kernel_trial.h"

namespace isobit {
namespace {

void add_rms_norm_in_place(Trial& trial) {
  constexpr int kH = 44;
  trial.bind({{"T", 3}, {"H", kH}});
  const Values x = trial.spread("x", 3);
  const Values residual = trial.spread("residual", 5);
  const Values weight = trial.spread("weight", 2);
  trial.set("eps", {0.25});
  trial.run();
  trial.expect_near("residual", [&](int i) { return Trial::Bounded{x[i] + residual[i]}; });
  const Values total = trial.get("residual");
  trial.expect_near("x", [&](int i) {
    const double* row = &total[i - i % kH];
    const double mean = inner_product(row, row, kH).value / kH;
    return Trial::Bounded{total[i] * weight[i % kH] / std::sqrt(mean + 0.25)};
  });
}

void rope_in_place(Trial& trial) {
  constexpr int kT = 5;
  constexpr int kD = 10;
  constexpr int kR = 3;
  trial.bind({{"T", kT}, {"N", 4}, {"KV", 2}, {"D", kD}, {"P", kR}});
  const Values position = trial.set("position", {0, 1, 77, 4099, 1000003});
  const Values turns = trial.set("turns", {0x1.45f306dcp61, 0x1.9p55, 0x1.3579bp40});
  const std::map<std::string, Values> before{{"q", trial.spread("q", 3)},
                                             {"k", trial.spread("k", 3)}};
  trial.run();
  for (const auto& [name, x] : before) {
    trial.expect_near(name, [&](int i) {
      const int d = i % kD;
      if (d >= 2 * kR) return Trial::Bounded{x[i], 0};
      const double circles = position[i / (x.size() / kT)] * turns[d % kR] * 0x1p-64;
      const double angle = 2 * std::numbers::pi * circles;
      const double other = d < kR ? -x[i + kR] : x[i - kR];
      return Trial::Bounded{x[i] * std::cos(angle) + other * std::sin(angle), 1e-6};
    });
  }
}

void write_cache(Trial& trial) {
  constexpr int kRow = 2 * 5;
  trial.bind({{"T", 6}, {"KV", 2}, {"D", 5}, {"P", 3}, {"S", 4}});
  const Values slot = trial.set("slot", {11, -1, 0, 12, 6, 0});
  for (const std::string name : {"k", "v"}) {
    const Values rows = trial.spread(name, 3);
    Values expected = trial.spread(name + "_cache", 1);
    for (const int t : {0, 4, 5}) {
      std::copy_n(&rows[t * kRow], kRow, &expected[static_cast<int>(slot[t]) * kRow]);
    }
    trial.run();
    EXPECT_EQ(trial.get(name + "_cache"), expected);
  }
}

double mass_of(const double* logits, int count, double temperature) {
  double total = 0;
  for (int v = 0; v < count; ++v) total += std::exp(logits[v] / temperature);
  return total;
}

void log_probs(Trial& trial) {
  constexpr int kV = 333;
  trial.bind({{"T", 3}, {"V", kV}});
  const Values logits = trial.spread("logits", 20);
  trial.run();
  trial.expect_near("y", [&](int i) {
    return Trial::Bounded{logits[i] - std::log(mass_of(&logits[i - i % kV], kV, 1)), 4e-6};
  });
}

uint64_t split_mix(uint64_t z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

void sample(Trial& trial) {
  constexpr int kT = 6;
  constexpr int kV = 333;
  trial.bind({{"T", kT}, {"V", kV}});
  const Values logits = trial.spread("logits", 4);
  const Values seed = trial.set("seed", {0, 1, 1, 12345, 0x1p52, 7});
  const Values position = trial.set("position", {0, 0, 1, 99, 131071, 3});
  const Values temperature = trial.set("temperature", {1, 1, 1, 0.5, 2, 0.75});
  trial.run();
  const Values token = trial.get("token");
  for (int t = 0; t < kT; ++t) {
    const uint64_t state = split_mix(static_cast<uint64_t>(seed[t])) +
                           static_cast<uint64_t>(position[t] + 1) * 0x9e3779b97f4a7c15;
    const double point = static_cast<double>(split_mix(state)) * 0x1p-64;
    const auto below = [&](double count) {
      return mass_of(&logits[t * kV], static_cast<int>(count), temperature[t]) /
             mass_of(&logits[t * kV], kV, temperature[t]);
    };
    EXPECT_LT(below(token[t]), point + 1e-6);
    EXPECT_GT(below(token[t] + 1), point - 1e-6);
  }
}

void sample_cutoff(Trial& trial) {
  constexpr int kT = 6;
  constexpr int kV = 333;
  trial.bind({{"T", kT}, {"V", kV}});
  Values logits = trial.spread("logits", 4);
  const Values temperature = trial.set("temperature", {1, 1, 2, 0.5, 1, 0.75});
  const Values top_k = trial.set("top_k", {kV, 1, 300, kV, 50, 200});
  const Values top_p = trial.set("top_p", {1, 1, 1, 0.9, 0.5, 0.99});
  const Values min_p = trial.set("min_p", {0, 0, 0, 0, 0, 0.1});
  trial.run();
  const Values cutoff = trial.get("cutoff");
  EXPECT_EQ(cutoff[0], -std::numeric_limits<double>::infinity());  // It has no filter.
  for (int t = 1; t < kT; ++t) {
    double* const row = &logits[t * kV];
    std::sort(row, row + kV, std::greater());
    const double least =
        std::max(row[static_cast<int>(top_k[t]) - 1], row[0] + temperature[t] * std::log(min_p[t]));
    const auto left = std::count_if(row, row + kV, [&](double x) { return x >= least; });
    const double goal = top_p[t] * mass_of(row, static_cast<int>(left), temperature[t]);
    int count = 1;
    while (mass_of(row, count, temperature[t]) < goal) ++count;
    EXPECT_EQ(cutoff[t], row[count - 1]) << t;
  }
}

}  // namespace

Checks step_checks() {
  return {{"add_rms_norm_in_place", add_rms_norm_in_place},
          {"log_probs", log_probs},
          {"rope_in_place", rope_in_place},
          {"sample", sample},
          {"sample_cutoff", sample_cutoff},
          {"write_cache", write_cache}};
}

}  // namespace isobit
