// From repetitions to a time and its noise, and from two results to a verdict.
#pragma once

#include <vector>

#include "dashboard/run.h"
#include "isobit/dashboard.h"

namespace isobit::dashboard {

// There must be a sample. A few disturbed ones move neither the time nor the noise.
Timing summarize(std::vector<double> microseconds);
Timing summarize(double median, double deviation, int64_t repetitions);

// Widens the noise of a kernel's timing by what no repetition shows: a launch's fixed cost differs
// from one process to the next.
Timing with_launch_drift(Timing timing);

Comparison::Row judge(const Result& before, const Result& after, const CompareOptions& options);

// The new time as a multiple of the old one, or 1 if there aren't both.
double ratio_of(const Comparison::Row& row);

// The order in which to show rows.
bool is_worse(const Comparison::Row& a, const Comparison::Row& b);

// "slower", "bits changed"
std::string_view name_of(Verdict verdict);

}  // namespace isobit::dashboard
