#include "tuner/race.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace isobit::tuner {
namespace {

constexpr size_t kFinalists = 6;
constexpr double kFinalistsWithin = 1.15;  // Of the best first time.
constexpr int kFinalRounds = 5;
constexpr int kDuelRounds = 15;
constexpr double kLeastGain = 0.005;
constexpr int kOutliers = 2;

// Fresh measurements, because the ones that picked the challenger flatter it.
bool beats_incumbent(size_t challenger, const Measure& measure) {
  std::vector<double> gains;
  for (int round = 0; round < kDuelRounds; ++round) {
    const bool incumbent_first = round % 2 == 0;
    const double first = measure(incumbent_first ? 0 : challenger);
    const double second = measure(incumbent_first ? challenger : 0);
    gains.push_back(std::log(incumbent_first ? first / second : second / first));
  }
  const double gain = median(gains);
  for (double& value : gains) value = std::abs(value - gain);
  std::ranges::sort(gains);
  // For normal noise this deviation is about four standard errors of the median.
  return gain > kLeastGain + gains[kDuelRounds - 1 - kOutliers];
}

}  // namespace

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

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
