#include "tuner/search/race.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/median.h"

namespace isobit::tuner {
namespace {

constexpr size_t kFinalists = 8;
constexpr double kFinalistsWithin = 1.15;  // Of the best first time.
constexpr int kFinalRounds = 5;

constexpr size_t kShortDuel = 10;
constexpr size_t kLongDuel = 40;
constexpr double kLeastGain = 0.005;
constexpr double kGainWorthALongDuel = 0.02;

// In this order a drift cancels, and so does the heat that each leaves for the next.
double gain_in_one_round(size_t challenger, const Measure& measure) {
  double incumbent_time = measure(0);
  const double challenger_time = measure(challenger) + measure(challenger);
  incumbent_time += measure(0);
  return std::log(incumbent_time / challenger_time);
}

// About four standard errors of the median under normal noise, unmoved by one outlier in ten.
double uncertainty_of(std::vector<double> values) {
  const double middle = median(values);
  for (double& value : values) value = std::abs(value - middle);
  std::ranges::sort(values);
  return 3.6 * values[values.size() * 9 / 10 - 1] / std::sqrt(values.size());
}

// Fresh measurements, because the ones that picked the challenger flatter it.
bool beats_incumbent(size_t challenger, const Measure& measure) {
  std::vector<double> gains;
  while (gains.size() < kShortDuel) gains.push_back(gain_in_one_round(challenger, measure));
  // So few rounds may understate the noise by half.
  if (median(gains) > kLeastGain + 2 * uncertainty_of(gains)) return true;
  if (median(gains) < kGainWorthALongDuel) return false;
  while (gains.size() < kLongDuel) gains.push_back(gain_in_one_round(challenger, measure));
  return median(gains) > kLeastGain + uncertainty_of(gains);
}

}  // namespace

std::vector<double> interleaved_medians(const std::vector<size_t>& contestants, int rounds,
                                        const Measure& measure) {
  std::vector<std::vector<double>> times(contestants.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t turn = 0; turn < contestants.size(); ++turn) {
      const size_t i = (turn + round) % contestants.size();
      times[i].push_back(measure(contestants[i]));
    }
  }
  std::vector<double> medians(times.size());
  std::ranges::transform(times, medians.begin(), median);
  return medians;
}

RaceOutcome race(size_t contestants, const Measure& measure, bool exhaustive) {
  RaceOutcome outcome;
  std::vector<double>& times = outcome.times;
  for (size_t i = 0; i < contestants; ++i) times.push_back(measure(i));
  const auto time_of = [&](size_t contestant) { return times[contestant]; };

  std::vector<size_t> finalists(contestants);
  std::iota(finalists.begin(), finalists.end(), 0);
  if (!exhaustive) {
    std::ranges::stable_sort(finalists, {}, time_of);
    finalists.resize(std::min(contestants, kFinalists));
    const double limit = times[finalists[0]] * kFinalistsWithin;
    std::erase_if(finalists, [&](size_t contestant) { return times[contestant] > limit; });
  }
  if (finalists.size() > 1) {
    const std::vector<double> medians = interleaved_medians(finalists, kFinalRounds, measure);
    for (size_t i = 0; i < finalists.size(); ++i) times[finalists[i]] = medians[i];
  }
  const size_t best = std::ranges::min(finalists, {}, time_of);
  if (best != 0 && beats_incumbent(best, measure)) outcome.winner = best;
  return outcome;
}

}  // namespace isobit::tuner
