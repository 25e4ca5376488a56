// A schedule says how each stage runs. It changes the time, and never a bit.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace isobit::codegen {

struct StageSchedule {
  std::string route;  // "map", "mma", "wgmma"
  std::map<std::string, int, std::less<>> knobs;

  // A knob that is left out has the value `otherwise`, so that stored schedules outlive new knobs.
  int get(std::string_view knob, int otherwise = 0) const;

  friend bool operator==(const StageSchedule&, const StageSchedule&) = default;
};

// One entry for each stage of the plan.
using Schedule = std::vector<StageSchedule>;

// "wgmma rows=128 stages=4 | map threads=128 vector=8"
std::string to_string(const StageSchedule& schedule);
std::string to_string(const Schedule& schedule);
Schedule parse_schedule(std::string_view text);

}  // namespace isobit::codegen
