// Times pipelines as a server would meet them: replays of a graph of calls, over inputs and
// routings that rotate so that the cache holds none of them.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "tuner/checking/fixture.h"
#include "tuner/checking/instruments.h"
#include "tuner/search/floor.h"

namespace isobit::tuner {

class Stopwatch {
 public:
  Stopwatch(Fixture& fixture, Instruments& instruments);

  // The pipeline and the stopwatch must outlive it.
  std::unique_ptr<runtime::Recording> record(const runtime::Pipeline& pipeline) const;
  // Of one call, from one replay.
  double microseconds(runtime::Recording& recording) const;

  // The calls in a replay. It follows from the sizes alone, so that runs can be compared.
  int64_t calls() const { return std::ssize(calls_); }
  double floor_microseconds() const;

 private:
  // Copies of one argument.
  struct Rotation {
    DeviceTensor copies;
    std::optional<DeviceTensor> first_values;  // Of an inout, which would drift toward zeros.
  };

  void rotate(size_t parameter);
  void vary_routings();

  Fixture& fixture_;
  Instruments& instruments_;
  std::vector<std::vector<TensorView>> calls_;
  std::vector<Rotation> rotations_;
  Demand mean_demand_;
};

}  // namespace isobit::tuner
