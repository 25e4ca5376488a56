// Puts a launch together from the parts in templates/device, as a step that the vendor's compiler
// builds. Its source is the parts' #includes, a printed Product, a Config, and one call.
#pragma once

#include <string>
#include <string_view>

#include "codegen/dot/product_source.h"

namespace isobit::codegen::dot {

// A class template over Config, and its header under templates/device.
struct Part {
  std::string_view name;
  std::string_view header;
};

struct TemplateLaunch {
  std::string_view name;  // The symbol is isobit_NAME.
  Part loop;              // Its run(product) is the whole of the launch.
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;
  int resident_blocks = 1;  // How many blocks must fit the registers of one processor.
  std::string intrinsics;   // Printed ones. An emulator has its own.
  std::string includes;
  std::string config;

  // Each of these adds a member to Config.
  void constant(std::string_view key, int value);
  void constants(std::string_view key, std::span<const int> values);
  void flag(std::string_view key, bool value);
  void part(std::string_view role, Part part);
};

// Everything but the step's blocks and tensor maps.
Step make_step(const Gemm& gemm, const TemplateLaunch& launch, const ProductSource& product);
// The same, of any struct Product.
Step make_step(const Problem& problem, int stage, const TemplateLaunch& launch,
               std::string_view product, const ArgumentList& arguments);

}  // namespace isobit::codegen::dot
