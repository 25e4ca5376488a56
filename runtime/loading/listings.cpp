#include "runtime/loading/listings.h"

#include <array>

#include "codegen/toolchains/nvidia_tools.h"
#include "runtime/loading/code_store.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/files.h"
#include "support/hash.h"
#include "support/log.h"
#include "support/text.h"
#include "support/thread_pool.h"

namespace isobit {
namespace {

struct EmitInfo {
  std::string_view name;
  std::string_view suffix;
  std::optional<codegen::Listing> listing;
  std::optional<Vendor> vendor;  // The only one that has this form.
};

// In the order of Emit.
constexpr std::array<EmitInfo, 8> kEmits{{
    {"ir", "ir"},
    {"mlir", "mlir", codegen::Listing::Mlir},
    {"source", "cu", codegen::Listing::Source},
    {"llvm", "ll", codegen::Listing::Llvm},
    {"ptx", "ptx", codegen::Listing::Ptx, Vendor::Nvidia},
    {"cubin", "cubin", std::nullopt, Vendor::Nvidia},
    {"hsaco", "hsaco", std::nullopt, Vendor::Amd},
    {"report", "txt"},
}};

std::string emit_unit(const codegen::Unit& unit, const Target& target, const EmitInfo& emit) {
  if (emit.listing) return unit.listing(*emit.listing);
  codegen::Code code = runtime::compile_offline(unit, target);
  // It stays PTX only if there is no assembler, and then this throws with the remedy.
  if (code.format == codegen::Code::Ptx) codegen::ptx_assembler();
  return std::move(code.bytes);
}

void dump(const std::string& folder, std::string_view name, std::string_view identity,
          const EmitInfo& emit, std::string_view text) {
  if (text.empty()) return;
  write_file(fmt::format("{}/{}.{}.{}", folder, name.substr(0, 128),
                         hash_bytes(identity).substr(0, 8), emit.suffix),
             text);
}

}  // namespace

Emit parse_emit(std::string_view text) {
  std::string known;
  for (size_t i = 0; i < kEmits.size(); ++i) {
    if (kEmits[i].name == lowercase(text)) return static_cast<Emit>(i);
    known += fmt::format("{}{}", i == 0 ? "" : ", ", kEmits[i].name);
  }
  fail(ErrorKind::Argument, "'{}' is not a form to emit; use one of {}", text, known);
}

namespace runtime {

std::vector<Artifact> emit_steps(const codegen::Executable& executable, const Target& target,
                                 Emit emit) {
  const EmitInfo& info = kEmits.at(static_cast<int>(emit));
  if (info.vendor && info.vendor != target.vendor) {
    fail(ErrorKind::Argument, "{} has no {} form; choose {} target", target.name, info.name,
         info.vendor == Vendor::Amd ? "an AMD" : "an NVIDIA");
  }
  std::vector<Artifact> artifacts(executable.steps.size());
  parallel_for(std::ssize(artifacts), [&](int64_t i) {
    const codegen::Unit& unit = executable.steps[i].unit;
    artifacts[i] = {unit.symbol, emit_unit(unit, target, info)};
  });
  std::erase_if(artifacts, [](const Artifact& artifact) { return artifact.bytes.empty(); });
  if (artifacts.empty()) {
    fail(ErrorKind::Argument,
         "{} has no {} form on {}: only `dot` on a matrix unit has source, and only the rest has "
         "mlir and llvm",
         executable.program.name, info.name, target.name);
  }
  return artifacts;
}

void dump_if_asked(const codegen::Executable& executable) {
  const auto folder = text_variable("ISOBIT_DUMP_DIR");
  if (!folder) return;
  make_folder(*folder);
  try {
    const std::string ir = language::to_string(executable.program);
    dump(*folder, executable.program.name, ir, kEmits[static_cast<int>(Emit::Ir)], ir);
    for (const codegen::Step& step : executable.steps) {
      for (const EmitInfo& emit : kEmits) {
        if (!emit.listing) continue;
        dump(*folder, step.unit.symbol, step.unit.identity, emit, step.unit.listing(*emit.listing));
      }
    }
  } catch (const Error& error) {
    warn_once(*folder, fmt::format("ISOBIT_DUMP_DIR: {}", error.what()));
  }
}

}  // namespace runtime
}  // namespace isobit
