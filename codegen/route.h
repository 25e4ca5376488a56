// A route is one way to lower a stage. It owns its knobs, its cost model and its code.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "codegen/codegen.h"

namespace isobit::codegen {

struct Candidate {
  StageSchedule schedule;
  double cost = 0;  // The model's estimate, in microseconds.
};

class Route {
 public:
  virtual ~Route() = default;

  virtual std::string_view name() const = 0;

  // Legal schedules worth trying, in any order. None if the route doesn't serve this stage.
  virtual std::vector<Candidate> candidates(const Problem& problem, int stage,
                                            std::span<const int64_t> dyn, int breadth) const = 0;

  // The knobs may come from a file, and so may hold anything.
  virtual bool is_legal(const Problem& problem, int stage, const StageSchedule& schedule) const = 0;

  // Appends the stage's steps. The units must not refer to the arguments after this returns.
  virtual void lower(const Problem& problem, int stage, const StageSchedule& schedule,
                     Executable& executable) const = 0;

  // How many of the following stages those steps do too.
  virtual int fused_stages(const StageSchedule& /*schedule*/) const { return 0; }

  // Adds a note for each fusion that those steps miss. Only a report asks for them.
  virtual void explain(const Problem& /*problem*/, int /*stage*/, const StageSchedule& /*schedule*/,
                       Notes& /*notes*/) const {}
};

const Route& map_route();        // Map stages on every target, through MLIR.
const Route& mma_route();        // Dot stages from sm_80 on.
const Route& wgmma_route();      // Dot stages on sm_90a.
const Route& mfma_route();       // Dot stages on gfx90a and gfx942.
const Route& attention_route();  // Loop stages on every matrix unit.

}  // namespace isobit::codegen
