#include "codegen/dot/traffic.h"

#include <algorithm>
#include <cmath>

#include "codegen/dot/formula_source.h"
#include "language/encodings.h"

namespace isobit::codegen::dot {

Traffic::Traffic(const Gemm& gemm, std::span<const int64_t> dyn) {
  const auto at_least_one = [](int64_t size) { return std::max(1.0, static_cast<double>(size)); };
  rows = at_least_one(gemm.rows(dyn));
  columns = at_least_one(gemm.program.evaluate(gemm.columns, dyn));
  depth = at_least_one(gemm.program.evaluate(gemm.depth, dyn));
  is_dense = gemm.grouping.is_dense();
  dots = gemm.dot_count();
  element_bytes = gemm.element_bytes();
  weight_bytes = gemm.streams.all.empty() ? element_bytes : 0;
  for (const Stream& stream : gemm.streams.all) weight_bytes += 1.0 * stream.bytes / stream.run;
  weight_operations = formula_cost(gemm);
  processors = gemm.problem.target.processors;

  const double all = at_least_one(gemm.grouping.count);
  groups = all * (1 - std::pow(1 - 1 / all, rows));
  // The counts are binomial: take the middles of a normal distribution's eighths.
  const double spread = std::sqrt((rows / groups - 1) * (1 - 1 / all));
  for (const double score : {-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53}) {
    group_sizes.push_back(std::max(1.0, std::round(rows / groups + score * spread)));
  }
}

double Traffic::over_groups(const std::function<double(double)>& of_rows) const {
  double sum = 0;
  for (const double size : group_sizes) sum += of_rows(size);
  return sum * groups / static_cast<double>(group_sizes.size());
}

double Traffic::memory_time() const {
  const double operands =
      groups * dots * columns * depth * weight_bytes + rows * depth / 2 * element_bytes;
  return (operands + 2 * rows * columns) / (kMemoryBytes * processors);
}

double Traffic::grouping_time(bool scans) const {
  constexpr double kSortTime = 3.0;
  constexpr double kScannedRows = 40;  // In a microsecond.
  return scans ? rows / kScannedRows : is_dense ? 0 : kSortTime;
}

double short_pieces(const Gemm& gemm, const Traffic& traffic, int depth, int columns) {
  constexpr double kRequestBytes = 12;  // Asking for a piece takes as long as reading these.
  if (!gemm.computes_weights()) return 1;
  const int weights = gemm.streams.has_bulk_codes() ? columns * language::kPackedRun : depth;
  return 1 + kRequestBytes / (weights * traffic.weight_bytes);
}

double overlapped(double a, double b) { return std::pow(std::pow(a, 5) + std::pow(b, 5), 0.2); }

void Shortlist::offer(std::vector<int> kind, double cost,
                      const std::function<StageSchedule()>& schedule) {
  std::vector<Candidate>& kept = kinds_[std::move(kind)];
  if (kept.size() == breadth_ && cost >= kept.back().cost) return;
  kept.insert(std::ranges::upper_bound(kept, cost, {}, &Candidate::cost), {schedule(), cost});
  kept.resize(std::min(kept.size(), breadth_));
}

std::vector<Candidate> Shortlist::cheapest(size_t count) const {
  std::vector<Candidate> candidates;
  for (const auto& entry : kinds_) std::ranges::copy(entry.second, std::back_inserter(candidates));
  std::ranges::stable_sort(candidates, {}, &Candidate::cost);
  candidates.resize(std::min(candidates.size(), count * breadth_));
  return candidates;
}

}  // namespace isobit::codegen::dot
