// A route's knobs are the int fields of a struct, whose initialisers are their defaults. One table
// of them gives parsing, printing and the search.
#pragma once

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

#include "codegen/schedule.h"

namespace isobit::codegen {

template <typename Knobs>
class KnobTable {
 public:
  struct Knob {
    std::string_view name;
    int Knobs::* field;
    std::vector<int> values;  // The legal ones, in the order of the search.
    // A schedule leaves it out when it has its default. A knob that is added after a release must
    // be quiet, so that the entries of stored tables are still among the candidates.
    bool is_quiet = false;
  };

  KnobTable(std::string_view route, std::vector<Knob> knobs)
      : route_(route), knobs_(std::move(knobs)) {}

  std::string_view route() const { return route_; }

  // Nothing if a knob is unknown, or has a value that isn't listed.
  std::optional<Knobs> parse(const StageSchedule& schedule) const {
    Knobs result;
    for (const auto& [name, value] : schedule.knobs) {
      const auto knob = std::ranges::find(knobs_, name, &Knob::name);
      if (knob == knobs_.end() || std::ranges::count(knob->values, value) == 0) return std::nullopt;
      result.*knob->field = value;
    }
    return result;
  }

  StageSchedule print(const Knobs& values) const {
    StageSchedule schedule{std::string(route_)};
    for (const Knob& knob : knobs_) {
      if (knob.is_quiet && values.*knob.field == Knobs{}.*knob.field) continue;
      schedule.knobs.emplace(knob.name, values.*knob.field);
    }
    return schedule;
  }

  // Calls `visit` on every combination.
  template <typename Visit>
  void for_each(const Visit& visit) const {
    for_each_where([](const Knobs& /*values*/) { return true; }, visit);
  }

  // The same, but `keeps` is asked after each knob is set, while the later ones are still 0.
  template <typename Keeps, typename Visit>
  void for_each_where(const Keeps& keeps, const Visit& visit) const {
    Knobs values;
    for (const Knob& knob : knobs_) values.*knob.field = 0;
    search(keeps, visit, values, 0);
  }

 private:
  template <typename Keeps, typename Visit>
  void search(const Keeps& keeps, const Visit& visit, Knobs values, size_t from) const {
    if (from == knobs_.size()) return visit(values);
    for (const int value : knobs_[from].values) {
      values.*knobs_[from].field = value;
      if (keeps(values)) search(keeps, visit, values, from + 1);
    }
  }

  std::string_view route_;
  std::vector<Knob> knobs_;
};

}  // namespace isobit::codegen
