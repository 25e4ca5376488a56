#include "tests/emulator/template_compiler.h"

#include <filesystem>

#include "codegen/toolchains/device_headers.h"
#include "support/error.h"
#include "support/files.h"
#include "support/hash.h"
#include "support/shared_library.h"
#include "tests/common/process.h"

namespace isobit::emulator {
namespace {

// Unoptimised, since a kernel compiles for longer than it runs.
const std::vector<std::string> kCommand = {"clang++-22",
                                           "-std=c++20",
                                           "-O0",
                                           "-w",
                                           "-nostdinc",
                                           "-nostdlib",
                                           "-shared",
                                           "-fPIC",
                                           "-fuse-ld=lld",
                                           "-Wl,-Bsymbolic",
                                           "-fno-exceptions",
                                           "-fno-math-errno",
                                           "-ffp-contract=off",
                                           "-ftrivial-auto-var-init=pattern",
                                           "-fsanitize=alignment,array-bounds",
                                           "-fsanitize-minimal-runtime",
                                           "-fno-sanitize-recover=all",
                                           "-fno-sanitize-link-runtime"};

std::string emulator_file(std::string_view name) {
  return read_file(fmt::format("tests/emulator/{}", name), 1 << 20);
}

// The real headers, but for the intrinsics.
std::string whole_source(std::string_view source, const Target& target) {
  const std::string common =
      fmt::format("#include \"types.cuh\"\n{}constexpr int kWave = {};\n{}",
                  emulator_file("calls.h"), target.wave, emulator_file("intrinsics/common.cuh"));
  return codegen::with_headers(common + std::string(source), [](std::string_view name) {
    if (name == "intrinsics.cuh") return std::string();
    return name.starts_with("intrinsics/") ? emulator_file(name) : codegen::device_header(name);
  });
}

void build_library(const std::string& source, const std::string& stem) {
  const FileLock lock(stem + ".lock");
  if (std::filesystem::exists(stem + ".so")) return;
  write_file(stem + ".cpp", source);
  std::vector<std::string> command = kCommand;
  command.insert(command.end(), {stem + ".cpp", "-o", stem + ".so"});
  const testing::ProcessResult result = testing::run_process(command);
  if (result.status != 0) {
    fail(ErrorKind::Internal, "a template doesn't compile for the emulator:\n{}", result.output);
  }
}

}  // namespace

codegen::EmulatedFunction compile_template(std::string_view source, std::string_view symbol,
                                           const Target& target) {
  std::string text = "//";
  for (const std::string& word : kCommand) text += " " + word;
  text += "\n" + whole_source(source, target);

  const std::filesystem::path folder =
      std::filesystem::read_symlink("/proc/self/exe").parent_path() / "emulated";
  std::filesystem::create_directories(folder);
  const std::string stem = folder / hash_bytes(text);
  build_library(text, stem);

  const std::optional<SharedLibrary> library = SharedLibrary::open({stem + ".so"});
  if (!library) fail(ErrorKind::Internal, "the emulator can't load {}.so", stem);
  codegen::EmulatedFunction function = nullptr;
  library->require(function, std::string(symbol).c_str());
  return function;
}

}  // namespace isobit::emulator
