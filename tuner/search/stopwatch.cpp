#include "tuner/search/stopwatch.h"

#include <algorithm>

#include "support/arithmetic.h"

namespace isobit::tuner {
namespace {

// About a millisecond of work, which hides the cost of starting a replay.
struct ReplaySize {
  double bytes;
  double evaluations;
  int64_t calls;
};
constexpr ReplaySize kGpuReplay{4e9, 1e12, 256};
constexpr ReplaySize kHostReplay{16e6, 3e7, 64};

// Data is cold once this many times the cache's size has passed through it.
constexpr int64_t kCacheTurnovers = 4;

bool is_host(const Fixture& fixture) { return fixture.device().info().id.kind == DeviceKind::Cpu; }

std::vector<const HostTensor*> input_values(const Fixture& fixture) {
  std::vector<const HostTensor*> values;
  for (const auto& input : fixture.inputs()) values.push_back(input ? &input->values : nullptr);
  return values;
}

bool is_routing(const Fixture& fixture, size_t parameter) {
  return !fixture.uses()[parameter].indexed.empty() && !fixture.outputs()[parameter] &&
         fixture.inputs()[parameter]->recipe && !fixture.uses()[parameter].is_looked_up;
}

}  // namespace

Stopwatch::Stopwatch(Fixture& fixture, Instruments& instruments)
    : fixture_(fixture), instruments_(instruments) {
  const ReplaySize size = is_host(fixture) ? kHostReplay : kGpuReplay;
  const double calls = std::min(size.bytes / (demand_of(fixture, input_values(fixture)).bytes + 1),
                                size.evaluations / (fixture.work().evaluations + 1));
  calls_.assign(std::clamp<int64_t>(static_cast<int64_t>(calls), 1, size.calls),
                fixture.arguments());
  for (size_t i = 0; i < fixture.arguments().size(); ++i) rotate(i);
  vary_routings();
}

void Stopwatch::rotate(size_t parameter) {
  runtime::Device& device = fixture_.device();
  const TensorView& layout = fixture_.arguments()[parameter];
  const auto& input = fixture_.inputs()[parameter];
  const bool is_inout = input && fixture_.outputs()[parameter];
  const int64_t enough =
      ceil_div(kCacheTurnovers * device.info().l2_bytes + 1, spanned_bytes(layout) + 1);
  const int64_t count = is_routing(fixture_, parameter) ? calls() : std::min(enough, calls());
  if (count == 1 && !is_inout) return;

  Rotation& rotation = rotations_.emplace_back(Rotation{DeviceTensor(device, layout, count)});
  if (is_inout) {
    rotation.first_values.emplace(device, layout, count).replicate(input->view);
  } else if (input) {
    rotation.copies.replicate(input->view);
  }
  for (int64_t call = 0; call < calls(); ++call) {
    calls_[call][parameter] = rotation.copies.view(call % count);
  }
}

void Stopwatch::vary_routings() {
  std::vector<const HostTensor*> values = input_values(fixture_);
  std::vector<std::optional<HostTensor>> routings(values.size());
  for (int64_t call = 0; call < calls(); ++call) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (call == 0 || !is_routing(fixture_, i)) continue;
      Recipe recipe = *fixture_.inputs()[i]->recipe;
      recipe.seed = random_bits(recipe.seed, call);
      values[i] = &routings[i].emplace(generate(recipe));
      upload(fixture_.device(), calls_[call][i], *values[i]);
    }
    const Demand demand = demand_of(fixture_, values);
    mean_demand_.bytes += demand.bytes / calls();
    mean_demand_.matrix_flops += demand.matrix_flops / calls();
  }
}

std::unique_ptr<runtime::Recording> Stopwatch::record(const runtime::Pipeline& pipeline) const {
  return fixture_.device().record(
      [this, &pipeline, workspace = fixture_.workspace(pipeline)](runtime::Stream stream) {
        for (const std::vector<TensorView>& arguments : calls_) {
          pipeline.run(arguments, fixture_.subject().dyn, workspace.get(), stream);
        }
      });
}

double Stopwatch::microseconds(runtime::Recording& recording) const {
  for (const Rotation& rotation : rotations_) {
    if (rotation.first_values) rotation.copies.assign(*rotation.first_values);
  }
  // The host's cache is shared with other programs, and emptying it takes longer than most calls.
  if (!is_host(fixture_)) instruments_.evict_cache();
  // The replay is queued behind that, so the time that the host takes to start it doesn't count.
  return recording.replay() / calls();
}

double Stopwatch::floor_microseconds() const {
  return tuner::floor_microseconds(mean_demand_, fixture_.device().target(),
                                   instruments_.bytes_per_microsecond());
}

}  // namespace isobit::tuner
