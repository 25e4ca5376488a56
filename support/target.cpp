#include "support/target.h"

#include <array>

#include "support/error.h"
#include "support/text.h"

namespace isobit {
namespace {

constexpr int kKiB = 1024;

// The peaks are the ratings of an A100, an H100 SXM, a B200, one die of an MI250X and an MI300X.
constexpr Target kTargets[] = {
    {"host", Vendor::Host, 0, MatrixUnit::Portable, 1, 0, 1},
    {"sm_80", Vendor::Nvidia, 80, MatrixUnit::Ampere, 32, 163 * kKiB, 108, 312.0 / 108, 70},
    {"sm_86", Vendor::Nvidia, 86, MatrixUnit::Ampere, 32, 99 * kKiB, 84, 0, 71},
    {"sm_89", Vendor::Nvidia, 89, MatrixUnit::Ampere, 32, 99 * kKiB, 142, 0, 81},
    {"sm_90a", Vendor::Nvidia, 90, MatrixUnit::Hopper, 32, 227 * kKiB, 132, 989.0 / 132, 80},
    {"sm_100", Vendor::Nvidia, 100, MatrixUnit::Blackwell, 32, 227 * kKiB, 148, 2250.0 / 148, 86},
    {"sm_120", Vendor::Nvidia, 120, MatrixUnit::Blackwell, 32, 99 * kKiB, 170, 0, 87},
    {"gfx90a", Vendor::Amd, 0x90a, MatrixUnit::Cdna2, 64, 64 * kKiB, 110, 191.5 / 110, 6},
    {"gfx942", Vendor::Amd, 0x942, MatrixUnit::Cdna3, 64, 64 * kKiB, 304, 1307.0 / 304, 6},
    {"gfx950", Vendor::Amd, 0x950, MatrixUnit::Portable, 64, 160 * kKiB, 256, 0, 7},
};

}  // namespace

std::string_view name_of(MatrixUnit unit) {
  constexpr std::array<std::string_view, 6> kNames{"portable",  "ampere", "hopper",
                                                   "blackwell", "cdna2",  "cdna3"};
  return kNames.at(static_cast<int>(unit));
}

std::span<const Target> known_targets() { return kTargets; }

Target find_target(std::string_view name) {
  std::string lower = lowercase(name);
  if (lower == "sm_90") lower = "sm_90a";
  if (lower == "cpu") lower = "host";
  std::string known;
  for (const Target& target : kTargets) {
    if (target.name == lower) return target;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", target.name);
  }
  fail(ErrorKind::Argument, "'{}' is not a target; use one of {}", name, known);
}

}  // namespace isobit
