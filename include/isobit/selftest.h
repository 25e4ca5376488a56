// Finds out whether isobit's promise holds on a device: which model its matrix unit follows, and
// whether every shipped kernel gives the reference's bits.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "isobit/tuning.h"

namespace isobit {

// How a device's `dot` compares with one matrix unit's model.
struct ModelFit {
  std::string model;  // "hopper"
  int64_t sums = 0;
  int64_t differing = 0;
  std::string example;  // The first sum that differs, with the bits of both.
};

struct UnitProbe {
  // Whether the sums that no model rounds were right. If not, the fault is not the unit's rounding.
  bool exact_sums_agree = false;
  std::vector<ModelFit> fits;  // The model that isobit assumes for the device comes first.

  bool agrees() const { return exact_sums_agree && fits.front().differing == 0; }
};

// Runs a `dot` on fixed inputs that tell the models apart. It uses the device in this process.
UnitProbe probe_matrix_unit(DeviceId device);

// Small cases of every shipped kernel, for Task::Check.
Workload selftest_workload();

}  // namespace isobit
