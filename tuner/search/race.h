// Picks the fastest of several contestants from noisy times, in few measurements.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace isobit::tuner {

// Times one contestant, once.
using Measure = std::function<double(size_t contestant)>;

// The median time of each of these, over rounds that take them in turn so that drift hits all
// alike.
std::vector<double> interleaved_medians(const std::vector<size_t>& contestants, int rounds,
                                        const Measure& measure);

struct RaceOutcome {
  size_t winner = 0;
  std::vector<double> times;  // For each contestant.
};

// Contestant 0 is the incumbent, and wins unless another beats it by more than the noise. Slow
// contestants are dropped after their first measurement, unless the race is `exhaustive`.
RaceOutcome race(size_t contestants, const Measure& measure, bool exhaustive);

}  // namespace isobit::tuner
