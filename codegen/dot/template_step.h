// Turns a template, its constants and a printed Stage into a step that the vendor's compiler
// builds.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "codegen/dot/stage_source.h"

namespace isobit::codegen::dot {

struct TemplateLaunch {
  std::string_view name;  // The template is templates/dot/NAME.cuh.
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
  int resident_blocks = 1;  // How many blocks must fit the registers of one processor.
  std::vector<std::string_view> parts{"tiles"};  // The templates that it builds on, in order.
  bool uses_hopper = false;                      // hopper.cuh
  std::string intrinsics;                        // Printed ones. An emulator has its own.
  std::string constants;

  void constant(std::string_view key, int value);
  void flag(std::string_view key, bool value);
};

// Everything but the step's blocks and tensor maps.
Step make_step(const Gemm& gemm, const TemplateLaunch& launch, const StageSource& stage);

}  // namespace isobit::codegen::dot
