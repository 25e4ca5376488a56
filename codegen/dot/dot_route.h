// What the routes of the main loops have in common: each reads its stage as a Gemm, and its
// schedules as a struct of knobs.
#pragma once

#include "codegen/dot/traffic.h"
#include "codegen/knobs.h"

namespace isobit::codegen::dot {

template <typename Knobs>
class DotRoute : public Route {
 public:
  explicit DotRoute(const KnobTable<Knobs>& table) : table_(table) {}

  std::string_view name() const final { return table_.route(); }

  std::vector<Candidate> candidates(const Problem& problem, int stage, std::span<const int64_t> dyn,
                                    int breadth) const final {
    const std::optional<Gemm> gemm = read(problem, stage);
    return gemm ? offer(*gemm, Traffic(*gemm, dyn), Shortlist(breadth)) : std::vector<Candidate>{};
  }

  bool is_legal(const Problem& problem, int stage, const StageSchedule& schedule) const final {
    const std::optional<Knobs> knobs = table_.parse(schedule);
    if (!knobs) return false;
    const std::optional<Gemm> gemm = read(problem, stage);
    return gemm && allows(*gemm, *knobs);
  }

  void lower(const Problem& problem, int stage, const StageSchedule& schedule,
             Executable& executable) const final {
    append_steps(Gemm(problem, stage), *table_.parse(schedule), executable);
  }

  void explain(const Problem& problem, int stage, const StageSchedule& schedule,
               Notes& notes) const final {
    const Gemm gemm(problem, stage);
    if (gemm.computes_weights() && gemm.streams.all.empty() &&
        problem.target.vendor == Vendor::Nvidia) {
      notes.push_back({gemm.store.span,
                       "these weights' codes are loaded one by one, as no copy can bring a step "
                       "of them: that needs static sizes and aligned lines that lie evenly apart"});
    }
    if (fused_stages(schedule) > 0) return;
    std::string cause = gemm.sinks.obstacle;
    if (gemm.sinks.combine)
      cause = "only `mma` with combine=1 adds up runs of rows, for few tokens";
    if (gemm.sinks.quantizer) cause = "only `wgmma` with quantize=1 quantises aligned results";
    if (cause.empty()) return;
    notes.push_back({problem.plan.stages[stage + 1].stores.front().span,
                     "this isn't part of the launch of the product before it: " + cause});
  }

 private:
  virtual bool runs_on(const Target& target) const = 0;
  // Whether any schedule can be legal. The functions below see no other products.
  virtual bool serves(const Gemm& /*gemm*/) const { return true; }
  virtual bool allows(const Gemm& gemm, const Knobs& knobs) const = 0;
  virtual std::vector<Candidate> offer(const Gemm& gemm, const Traffic& traffic,
                                       Shortlist shortlist) const = 0;
  virtual void append_steps(const Gemm& gemm, const Knobs& knobs, Executable& executable) const = 0;

  std::optional<Gemm> read(const Problem& problem, int stage) const {
    if (!runs_on(problem.target) || problem.plan.stages[stage].kind != Stage::Dot) {
      return std::nullopt;
    }
    Gemm gemm(problem, stage);
    return serves(gemm) ? std::optional(std::move(gemm)) : std::nullopt;
  }

  const KnobTable<Knobs>& table_;
};

}  // namespace isobit::codegen::dot
