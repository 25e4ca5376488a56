#include "codegen/map/knobs.h"

#include <numeric>

#include "codegen/knobs.h"

namespace isobit::codegen::map {
namespace {

std::vector<int> from_to(int least, int most) {
  std::vector<int> values(most - least + 1);
  std::iota(values.begin(), values.end(), least);
  return values;
}

std::vector<int> powers_of_two(int most) {
  std::vector<int> values;
  for (int value = 1; value <= most; value *= 2) values.push_back(value);
  return values;
}

KnobTable<Knobs> make_table(bool is_gpu) {
  const std::vector<int> on_a_gpu = from_to(0, is_gpu ? 1 : 0);
  std::vector<KnobTable<Knobs>::Knob> knobs{
      {"vector", &Knobs::vector, powers_of_two(is_gpu ? 32 : 64)},
      {"unroll", &Knobs::unroll, from_to(1, is_gpu ? 16 : 4)},
      {"claim", &Knobs::winner_table, {0, 1}, true},
      {"fuse", &Knobs::fuse, from_to(0, kMostFused), true},
      {"realign", &Knobs::realign, on_a_gpu, true},
      {"stream", &Knobs::stream, on_a_gpu, true},
      {"spread", &Knobs::spread, on_a_gpu, true}};
  if (is_gpu) {
    knobs.push_back({"threads", &Knobs::threads, powers_of_two(1024)});
    knobs.push_back({"group", &Knobs::group, powers_of_two(1024)});
  }
  return {kRouteName, std::move(knobs)};
}

const KnobTable<Knobs>& table_for(const Target& target) {
  static const KnobTable<Knobs> gpu = make_table(true);
  static const KnobTable<Knobs> host = make_table(false);
  return target.is_gpu() ? gpu : host;
}

}  // namespace

std::optional<Knobs> read_knobs(const StageSchedule& schedule, const Target& target) {
  const std::optional<Knobs> knobs = table_for(target).parse(schedule);
  if (knobs && (knobs->threads < target.wave || knobs->group > knobs->threads)) return std::nullopt;
  return knobs;
}

StageSchedule to_schedule(const Knobs& knobs, const Target& target) {
  return table_for(target).print(knobs);
}

}  // namespace isobit::codegen::map
