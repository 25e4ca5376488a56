// The processors that isobit compiles for, each described once.
#pragma once

#include <span>
#include <string_view>

namespace isobit {

enum class Vendor { Host, Nvidia, Amd };

// The rule by which a device's `dot` rounds. See docs/numerics.md.
enum class MatrixUnit { Portable, Ampere, Hopper, Blackwell, Cdna2, Cdna3 };

std::string_view name_of(MatrixUnit unit);

struct Target {
  std::string_view name;  // "host", "sm_90a", "gfx942"
  Vendor vendor = Vendor::Host;
  int version = 0;  // 90 for sm_90a
  MatrixUnit unit = MatrixUnit::Portable;
  int wave = 1;          // Threads that run in lockstep.
  int shared_bytes = 0;  // The most shared memory that one block may have.
  int processors = 1;    // SMs, CUs or cores: a typical count, until a device sets its own.
  // The dense bf16 peak of one processor, in TFLOP/s. 0 if it isn't known.
  double matrix_teraflops = 0;
  // The oldest that has all that we use of it: PTX ISA 8.0 as 80, or ROCm's major version.
  int oldest_toolchain = 0;
  bool emulated = false;  // GPU schedules, compiled for the host. See codegen/emulation.h.

  bool is_gpu() const { return vendor != Vendor::Host; }
  // Whether a launch may begin while the one before it drains (programmatic dependent launch).
  bool overlaps_launches() const { return vendor == Vendor::Nvidia && version >= 90; }
};

std::span<const Target> known_targets();

// Throws an error that lists the known names. "sm_90" is sm_90a.
Target find_target(std::string_view name);

}  // namespace isobit
