#include "codegen/dot/template_step.h"

#include <fmt/format.h>

#include "codegen/toolchains/amd_tools.h"
#include "codegen/toolchains/device_headers.h"
#include "codegen/toolchains/nvidia_tools.h"
#include "support/error.h"

namespace isobit::codegen::dot {
namespace {

std::string include(Part part) { return fmt::format("#include \"{}\"\n", part.header); }

std::string whole_source(const std::string& source) {
  return with_headers(source, [](std::string_view name) { return device_header(name); });
}

std::string device_entry(std::string_view symbol, const TemplateLaunch& launch,
                         const ArgumentList& arguments) {
  std::string parameters;
  std::string values;
  for (const auto& [argument, type, name] : arguments.fields()) {
    const bool is_map = argument.kind == Argument::TensorMap;
    const std::string_view comma = values.empty() ? "" : ", ";
    parameters +=
        fmt::format("{}{} {}", comma, is_map ? "const __grid_constant__ TensorMap" : type, name);
    values += fmt::format("{}{}{}", comma, is_map ? "&" : "", name);
  }
  const std::string cluster =
      launch.cluster > 1 ? fmt::format(" __cluster_dims__({}, 1, 1)", launch.cluster) : "";
  return fmt::format(
      "extern \"C\" __global__ void __launch_bounds__(Config::kThreads, {}){}\n{}({}) {{\n"
      "  {}<Config>::run(Product{{{}}});\n}}\n",
      launch.resident_blocks, cluster, symbol, parameters, launch.loop.name, values);
}

std::string emulated_entry(std::string_view symbol, Part loop, const ArgumentList& arguments) {
  std::string values;
  int index = 0;
  for (const auto& field : arguments.fields()) {
    values += fmt::format("({})arguments[{}], ", field.type, index++);
  }
  return fmt::format(
      "extern \"C\" void {}(const u64* arguments, const void* self) {{\n"
      "  enter(self);\n  {}<Config>::run(Product{{{}}});\n}}\n",
      symbol, loop.name, values);
}

Unit emulated_unit(std::string symbol, const Target& target, const std::string& source) {
  return {.symbol = std::move(symbol),
          .identity = fmt::format("emulated {}\n{}", target.name, source),
          .compiler_version = [] { return std::string(); },
          .compile = [=] { return Code{Code::EmulatedSource, source}; },
          .listing = [=](Listing listing) { return listing == Listing::Source ? source : ""; }};
}

std::string identity_of(const Target& target, const std::vector<std::string>& options,
                        const std::string& source) {
  std::string identity(target.name);
  for (const std::string& option : options) identity += " " + option;
  return identity + "\n" + source;
}

Unit cuda_unit(std::string symbol, const Target& target, const std::string& source) {
  // The language fixes each rounding, so the compiler may not fuse any.
  static const std::vector<std::string> kOptions{"--std=c++17",      "--fmad=false",
                                                 "--ftz=false",      "--prec-div=true",
                                                 "--prec-sqrt=true", "--diag-suppress=177"};
  return {
      .symbol = std::move(symbol),
      .identity = identity_of(target, kOptions, source),
      .compiler_version = [] { return "nvrtc " + nvrtc_version(); },
      .compile = [=] { return Code{Code::Cubin, compile_cuda(source, target, kOptions).cubin}; },
      .listing = [=](Listing listing) -> std::string {
        if (listing == Listing::Ptx) return compile_cuda(source, target, kOptions).ptx;
        return listing == Listing::Source ? whole_source(source) : "";
      }};
}

Unit hip_unit(std::string symbol, const Target& target, const std::string& source) {
  // Code objects of version 5 load on every ROCm 6.
  static const std::vector<std::string> kOptions{"-std=c++17",
                                                 "-O3",
                                                 "-mcode-object-version=5",
                                                 "-ffp-contract=off",
                                                 "-fno-gpu-flush-denormals-to-zero",
                                                 "-fhip-fp32-correctly-rounded-divide-sqrt"};
  return {
      .symbol = std::move(symbol),
      .identity = identity_of(target, kOptions, source),
      .compiler_version = [] { return "hiprtc " + hiprtc_version(); },
      .compile = [=] { return Code{Code::Hsaco, compile_hip(source, target, kOptions)}; },
      .listing =
          [=](Listing listing) { return listing == Listing::Source ? whole_source(source) : ""; }};
}

}  // namespace

void TemplateLaunch::constant(std::string_view key, int value) {
  config += fmt::format("  static constexpr int {} = {};\n", key, value);
}

void TemplateLaunch::constants(std::string_view key, std::span<const int> values) {
  config += fmt::format("  static constexpr int {}[] = {{{}}};\n", key, fmt::join(values, ", "));
}

void TemplateLaunch::flag(std::string_view key, bool value) {
  config += fmt::format("  static constexpr bool {} = {};\n", key, value);
}

void TemplateLaunch::part(std::string_view role, Part part) {
  includes += include(part);
  config += fmt::format("  using {} = {}<Config>;\n", role, part.name);
}

Step make_step(const Gemm& gemm, const TemplateLaunch& launch, const ProductSource& product) {
  return make_step(gemm.problem, gemm.stage, launch, product.text(), product.arguments());
}

Step make_step(const Problem& problem, int stage, const TemplateLaunch& launch,
               std::string_view product, const ArgumentList& arguments) {
  const Target& target = problem.target;
  const std::string symbol = fmt::format("isobit_{}", launch.name);
  const std::string source = fmt::format(
      "#include \"float8.cuh\"\n{}{}\n{}\nstruct Config {{\n  using Product = ::Product;\n"
      "  static constexpr int kThreads = {};\n  static constexpr int kSharedBytes = {};\n"
      "  static constexpr int kCluster = {};\n{}}};\n\n",
      launch.includes, include(launch.loop), product, launch.threads, launch.shared_bytes,
      launch.cluster, launch.config);

  Step step{.stage = stage,
            .threads = launch.threads,
            .shared_bytes = launch.shared_bytes,
            .cluster = launch.cluster};
  for (const auto& field : arguments.fields()) step.arguments.push_back(field.argument);
  if (target.emulated) {
    step.unit =
        emulated_unit(symbol, target, source + emulated_entry(symbol, launch.loop, arguments));
  } else {
    const std::string whole = source + launch.intrinsics + device_entry(symbol, launch, arguments);
    step.unit = (target.vendor == Vendor::Amd ? hip_unit : cuda_unit)(symbol, target, whole);
  }
  return step;
}

}  // namespace isobit::codegen::dot
