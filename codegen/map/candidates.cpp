#include "codegen/map/candidates.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "codegen/map/cost.h"
#include "codegen/map/scatter.h"

namespace isobit::codegen::map {
namespace {

// Of those that fuse, and of those that don't.
constexpr size_t kMostCandidates = 16;
// The model can't tell what cache hints will do, so this many of the best are tried with them too.
constexpr size_t kStreamedCandidates = 2;
// Of its estimated time. The model is no finer than this, and a tie should go to fewer launches.
constexpr double kFusedShare = 0.95;

std::vector<Knobs> knobs_to_try(const Problem& problem, bool shares_rows) {
  const Target& target = problem.target;
  if (!target.is_gpu()) return {{.vector = 32}, {.vector = 64}, {.vector = 32, .unroll = 2}};
  const bool may_realign =
      target.vendor == Vendor::Nvidia &&
      std::ranges::any_of(problem.layouts, [](Layout layout) { return layout.alignment < 8; });
  std::vector<Knobs> all;
  for (int threads = 128; threads <= (shares_rows ? 1024 : 512); threads *= 2) {
    const int most = shares_rows ? threads : target.wave;
    for (int group = most; group >= (shares_rows ? 4 : most / 2); group /= 2) {
      for (const int unroll : {1, 2, 4, 8, 16}) {
        for (const int vector : {16, 8, 4}) {
          all.push_back({.vector = vector, .unroll = unroll, .threads = threads, .group = group});
        }
        if (!may_realign || unroll > 4) continue;
        all.push_back({.unroll = unroll, .threads = threads, .group = group, .realign = 1});
      }
    }
  }
  return all;
}

// A larger block than a slice needs would only make more slices wait at each barrier.
std::vector<Knobs> fused_knobs_to_try(const Problem& problem) {
  if (!problem.target.is_gpu()) return knobs_to_try(problem, true);
  std::vector<Knobs> all;
  for (int group = 4; group <= 1024; group *= 2) {
    for (const int unroll : {1, 2, 4, 8}) {
      for (const int vector : {16, 32}) {
        all.push_back(
            {.vector = vector, .unroll = unroll, .threads = std::max(group, 128), .group = group});
      }
    }
  }
  return all;
}

// The stage's launches under one choice of `winner_table`, `fuse` and `spread`.
class Search {
 public:
  Search(const Problem& problem, int stage, const Knobs& choice)
      : problem_(problem),
        program_(problem.plan.program),
        layouts_(problem.layouts),
        choice_(choice),
        passes_(passes_of(program_, problem.plan, stage, choice)) {
    for (const Pass& pass : passes_) {
      std::vector<Part>& parts = parts_.emplace_back();
      for (const language::Store& store : pass.stores) {
        parts.push_back({store, pass.nest_of(program_, store, problem.target, choice)});
      }
    }
    layouts_.resize(program_.tensors.size());
  }

  bool can_spread() const {
    return problem_.target.is_gpu() &&
           std::ranges::any_of(parts_.back(), map::can_spread, &Part::nest);
  }

  // Knobs that give the same tilings as earlier ones are left out.
  void add_candidates(std::span<const int64_t> dyn, std::vector<Candidate>& candidates) {
    const std::optional<Fusion>& fusion = passes_.back().fusion;
    const bool shares_rows = std::ranges::any_of(parts_.back(), [](const Part& part) {
      return !part.nest.scope(Nest::kRow).reductions.empty();
    });
    std::set<std::vector<int>> seen;
    for (Knobs knobs :
         fusion ? fused_knobs_to_try(problem_) : knobs_to_try(problem_, shares_rows)) {
      knobs.winner_table = choice_.winner_table;
      knobs.fuse = choice_.fuse;
      knobs.spread = choice_.spread;
      if (fusion && !fits_in_block(*fusion, problem_.target, knobs)) continue;
      if (!seen.insert(tile(knobs)).second) continue;
      candidates.push_back({to_schedule(knobs, problem_.target), cost(knobs, dyn)});
    }
  }

 private:
  // Returns all that the knobs decided.
  std::vector<int> tile(const Knobs& knobs) {
    std::vector<int> decided{knobs.realign};
    for (std::vector<Part>& parts : parts_) {
      for (auto& [store, nest, tiling] : parts) {
        tiling = make_tiling(program_, store, nest, layouts_[store.tensor], problem_.target, knobs,
                             passes_.back().depth());
        decided.insert(decided.end(), {tiling.width, tiling.group, tiling.unroll, tiling.batch});
      }
    }
    return decided;
  }

  double cost(const Knobs& knobs, std::span<const int64_t> dyn) {
    const Setting setting{layouts_, problem_.target, knobs, dyn};
    if (const std::optional<Fusion>& fusion = passes_.back().fusion) {
      std::vector<Tiling> tilings;
      for (const Part& part : parts_.back()) tilings.push_back(part.tiling);
      const Slicing slicing = make_slicing(program_, *fusion, tilings, problem_.target, knobs);
      return estimate_fused_time(parts_.back(), *fusion, slicing, setting);
    }
    double time = 0;
    for (const std::vector<Part>& parts : parts_) time += estimate_time(parts, setting);
    return time;
  }

  const Problem& problem_;
  language::Program program_;
  std::vector<Layout> layouts_;
  Knobs choice_;
  std::vector<Pass> passes_;
  std::vector<std::vector<Part>> parts_;  // Of each pass.
};

void keep_best(std::vector<Candidate>& candidates, size_t count) {
  std::ranges::stable_sort(candidates, {}, &Candidate::cost);
  candidates.resize(std::min(candidates.size(), count));
}

std::vector<Candidate> separate_candidates(const Problem& problem, int stage,
                                           std::span<const int64_t> dyn, int breadth) {
  std::vector<Candidate> candidates;
  Search plain(problem, stage, {});
  plain.add_candidates(dyn, candidates);
  if (plain.can_spread()) Search(problem, stage, {.spread = 1}).add_candidates(dyn, candidates);
  const auto can_scan = [&](const language::Store& store) {
    return rival_variables(problem.plan.program, store).size() == 1;
  };
  if (std::ranges::any_of(problem.plan.stages[stage].stores, can_scan)) {
    Search(problem, stage, {.winner_table = 1}).add_candidates(dyn, candidates);
  }
  keep_best(candidates, kMostCandidates * breadth);
  return candidates;
}

// For each size of slice, the most stages that it allows.
std::vector<int> fuses_to_try(const Plan& plan, int stage) {
  std::vector<int> fuses;
  std::optional<int> depth;
  for (int fuse = 1; fuse <= kMostFused; ++fuse) {
    const std::optional<Fusion> fusion = find_fusion(plan, stage, fuse);
    if (!fusion) break;
    if (std::exchange(depth, fusion->depth()) == fusion->depth()) fuses.pop_back();
    fuses.push_back(fuse);
  }
  return fuses;
}

// Each is credited with the time that the stages it absorbs would take on their own.
std::vector<Candidate> fused_candidates(const Problem& problem, int stage,
                                        std::span<const int64_t> dyn, int breadth) {
  std::vector<Candidate> candidates;
  double saved = 0;
  int absorbed = 0;
  for (const int fuse : fuses_to_try(problem.plan, stage)) {
    while (absorbed < fuse) {
      saved += separate_candidates(problem, stage + ++absorbed, dyn, 1).front().cost;
    }
    const size_t first = candidates.size();
    Search(problem, stage, {.fuse = fuse}).add_candidates(dyn, candidates);
    for (Candidate& candidate : std::span(candidates).subspan(first)) {
      candidate.cost = kFusedShare * candidate.cost - saved;
    }
  }
  keep_best(candidates, kMostCandidates * breadth);
  return candidates;
}

}  // namespace

std::vector<Candidate> find_candidates(const Problem& problem, int stage,
                                       std::span<const int64_t> dyn, int breadth) {
  std::vector<Candidate> candidates = separate_candidates(problem, stage, dyn, breadth);
  std::ranges::move(fused_candidates(problem, stage, dyn, breadth), std::back_inserter(candidates));
  std::ranges::stable_sort(candidates, {}, &Candidate::cost);
  if (problem.target.vendor != Vendor::Nvidia) return candidates;
  for (size_t i = 0, count = std::min(candidates.size(), kStreamedCandidates * breadth); i < count;
       ++i) {
    Knobs knobs = read_knobs(candidates[i].schedule, problem.target).value();
    knobs.stream = 1;
    const double cost = candidates[i].cost;
    candidates.push_back({to_schedule(knobs, problem.target), cost + 0.01 * std::abs(cost)});
  }
  return candidates;
}

}  // namespace isobit::codegen::map
