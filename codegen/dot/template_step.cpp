#include "codegen/dot/template_step.h"

#include "codegen/toolchains/amd_tools.h"
#include "codegen/toolchains/nvidia_tools.h"
#include "support/error.h"
#include "templates/templates.h"

namespace isobit::codegen::dot {
namespace {

std::string file(std::string_view name) {
  return fmt::format("{}\n", templates::file(fmt::format("dot/{}.cuh", name)));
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
      "extern \"C\" __global__ void __launch_bounds__(kThreads, {}){}\n{}({}) {{\n"
      "  run(Stage{{{}}});\n}}\n",
      launch.resident_blocks, cluster, symbol, parameters, values);
}

std::string emulated_entry(std::string_view symbol, const ArgumentList& arguments) {
  std::string values;
  int index = 0;
  for (const auto& field : arguments.fields()) {
    values += fmt::format("({})arguments[{}], ", field.type, index++);
  }
  return fmt::format(
      "extern \"C\" void {}(const u64* arguments, const void* self) {{\n"
      "  enter(self);\n  run(Stage{{{}}});\n}}\n",
      symbol, values);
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
        return listing == Listing::Source ? source : "";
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
  return {.symbol = std::move(symbol),
          .identity = identity_of(target, kOptions, source),
          .compiler_version = [] { return "hiprtc " + hiprtc_version(); },
          .compile = [=] { return Code{Code::Hsaco, compile_hip(source, target, kOptions)}; },
          .listing = [=](Listing listing) { return listing == Listing::Source ? source : ""; }};
}

}  // namespace

void TemplateLaunch::constant(std::string_view key, int value) {
  constants += fmt::format("constexpr int {} = {};\n", key, value);
}

void TemplateLaunch::flag(std::string_view key, bool value) {
  constants += fmt::format("constexpr bool {} = {};\n", key, value);
}

Step make_step(const Gemm& gemm, const TemplateLaunch& launch, const StageSource& stage) {
  const Target& target = gemm.problem.target;
  const std::string symbol = fmt::format("isobit_{}", launch.name);
  std::string parts;
  for (const std::string_view part : launch.parts) parts += file(part);
  const std::string body = fmt::format(
      "{}constexpr int kThreads = {};\nconstexpr int kSharedBytes = {};\n"
      "constexpr int kCluster = {};\nconstexpr int kBuckets = {};\n{}\n{}\n{}{}",
      file("scalar") + file("float8"), launch.threads, launch.shared_bytes, launch.cluster,
      gemm.buckets(), launch.constants, stage.text(), parts, file(launch.name));

  Step step{.stage = gemm.stage,
            .threads = launch.threads,
            .shared_bytes = launch.shared_bytes,
            .cluster = launch.cluster};
  for (const auto& field : stage.arguments().fields()) step.arguments.push_back(field.argument);
  if (target.emulated) {
    step.unit = emulated_unit(symbol, target, body + emulated_entry(symbol, stage.arguments()));
  } else if (target.vendor == Vendor::Amd) {
    step.unit = hip_unit(
        symbol, target,
        file("types") + file("hip") + body + device_entry(symbol, launch, stage.arguments()));
  } else {
    step.unit =
        cuda_unit(symbol, target,
                  file("types") + file("cuda") + (launch.uses_hopper ? file("hopper") : "") +
                      launch.intrinsics + body + device_entry(symbol, launch, stage.arguments()));
  }
  return step;
}

}  // namespace isobit::codegen::dot
