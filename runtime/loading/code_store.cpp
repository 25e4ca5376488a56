#include "runtime/loading/code_store.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "cache/bundle.h"
#include "codegen/toolchains/nvidia_tools.h"
#include "runtime/counters.h"
#include "runtime/loading/build_id.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/log.h"

namespace isobit::runtime {
namespace {

// In the order of codegen::Code::Format.
constexpr std::array<std::string_view, 5> kFormatNames{"ptx", "cubin", "hsaco", "object",
                                                       "emulated"};

codegen::Code to_code(cache::Binary binary) {
  const auto* format = std::ranges::find(kFormatNames, binary.format);
  if (format == kFormatNames.end()) {
    fail(ErrorKind::Argument, "the stored code of {} has the unknown format '{}'", binary.label,
         binary.format);
  }
  return {static_cast<codegen::Code::Format>(format - kFormatNames.begin()),
          std::move(binary.bytes)};
}

codegen::Code counted(const codegen::Unit& unit, FunctionRef<codegen::Code()> compile) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  codegen::Code code = compile();
  const int64_t microseconds = (Clock::now() - start) / std::chrono::microseconds(1);
  count(Count::Compiles);
  count(Count::CompileMicroseconds, microseconds);
  log(LogLevel::Info, "compiled {} in {} ms", unit.symbol, microseconds / 1000);
  return code;
}

// A bundle's cubin is for the target, and loads on the GPUs of that generation only.
bool can_load(const Device& device, const cache::Binary& bundled) {
  const int capability = device.info().compute_capability;
  return bundled.format != kFormatNames[codegen::Code::Cubin] || capability == 0 ||
         capability / 10 == device.target().version / 10;
}

const cache::Binary* find_in_bundle(const Device& device, const codegen::Unit& unit) {
  const cache::Bundle* bundle = cache::active_bundle();
  if (!bundle) return nullptr;
  if (bundle->build != build_id()) {
    const std::string problem = fmt::format(
        "ISOBIT_BUNDLE was made by isobit {}, whose binaries isobit {} can't use; make it again",
        bundle->build, build_id());
    if (is_compiling_forbidden()) throw Error(ErrorKind::Environment, problem);
    warn_once(bundle->build, problem);
    return nullptr;
  }
  const auto found = bundle->binaries.find(bundle_key(unit));
  const bool is_usable = found != bundle->binaries.end() && can_load(device, found->second);
  return is_usable ? &found->second : nullptr;
}

[[noreturn]] void refuse_to_compile(const codegen::Unit& unit, const Target& target) {
  fail(ErrorKind::Environment,
       "{} for {} is in neither the bundle nor the cache, and ISOBIT_NO_COMPILE forbids compiling "
       "it; log the engine's calls with ISOBIT_CALL_LOG, and give that log to `isobit bundle`",
       unit.symbol, target.name);
}

// The driver assembles PTX, and does so for the GPU's own compute capability, not the target's.
std::string disk_key(const Device& device, const codegen::Unit& unit) {
  try {
    return hash_bytes(fmt::format("{}\n{}\n{}\n{}\n{}\n{}", build_id(), device.target().name,
                                  device.info().compute_capability, device.info().driver,
                                  unit.compiler_version(), unit.identity));
  } catch (const Error&) {
    if (is_compiling_forbidden()) refuse_to_compile(unit, device.target());
    throw;
  }
}

codegen::Code obtain(Device& device, const codegen::Unit& unit) {
  if (const cache::Binary* bundled = find_in_bundle(device, unit)) {
    count(Count::BundleHits);
    return to_code(*bundled);
  }
  bool compiled = false;
  cache::Binary binary = cache::find_or_build(disk_key(device, unit), [&] {
    if (is_compiling_forbidden()) refuse_to_compile(unit, device.target());
    compiled = true;
    return to_binary(counted(unit, [&] { return device.assemble(unit.compile()); }), unit,
                     device.target());
  });
  if (!compiled) {
    count(Count::DiskHits);
    log(LogLevel::Debug, "found {} in the cache", unit.symbol);
  }
  return to_code(std::move(binary));
}

}  // namespace

const Function& load_function(Device& device, const codegen::Step& step) {
  // The shared memory that a function may have is set as it is loaded.
  const std::string key = fmt::format("{} {}", hash_bytes(step.unit.identity), step.shared_bytes);
  return *device.functions().get(key, [&] { return device.load(obtain(device, step.unit), step); });
}

void store_code(Device& device, const codegen::Unit& unit) { obtain(device, unit); }

codegen::Code compile_offline(const codegen::Unit& unit, const Target& target) {
  return counted(unit, [&] {
    codegen::Code code = unit.compile();
    if (code.format != codegen::Code::Ptx) return code;
    auto cubin = codegen::assemble_ptx(code.bytes, target);
    return cubin ? codegen::Code{codegen::Code::Cubin, std::move(*cubin)} : code;
  });
}

std::string bundle_key(const codegen::Unit& unit) { return hash_bytes(unit.identity); }

cache::Binary to_binary(codegen::Code code, const codegen::Unit& unit, const Target& target) {
  return {fmt::format("{} {}", unit.symbol, target.name), std::string(kFormatNames.at(code.format)),
          std::move(code.bytes)};
}

bool is_compiling_forbidden() { return flag_variable("ISOBIT_NO_COMPILE"); }

}  // namespace isobit::runtime
