#include "codegen/map/hsaco.h"

#include <lld/Common/Driver.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/ADT/SmallString.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Signals.h>

#include "support/error.h"
#include "support/files.h"

LLD_HAS_DRIVER(elf)

namespace isobit::codegen::map {

std::string link_hsaco(std::string_view object) {
  static bool can_run = true;
  if (!can_run)
    fail(ErrorKind::Internal, "lld failed earlier, and can't run in this process again");

  // lld works on files only.
  llvm::SmallString<128> folder;
  if (const std::error_code error = llvm::sys::fs::createUniqueDirectory("isobit", folder)) {
    fail(ErrorKind::Environment,
         "linking AMD code needs a temporary folder: {}; set TMPDIR to a writable one",
         error.message());
  }
  const llvm::scope_exit remove([&] { std::ignore = llvm::sys::fs::remove_directories(folder); });
  const std::string input = std::string(folder) + "/kernel.o";
  const std::string output = std::string(folder) + "/kernel.hsaco";
  write_file(input, object);

  std::string log;
  llvm::raw_string_ostream stream(log);
  const lld::Result result = lld::lldMain(
      {"ld.lld", "-shared", "--no-undefined", "--threads=1", input.c_str(), "-o", output.c_str()},
      stream, stream, {{lld::Gnu, &lld::elf::link}});
  can_run = result.canRunAgain;
  // lld set handlers for most signals, to delete its unfinished output. The process isn't ours.
  llvm::sys::unregisterHandlers();
  if (result.retCode != 0) fail(ErrorKind::Environment, "lld couldn't link AMD code: {}", log);
  constexpr int64_t kMostBytes = 1 << 30;
  return read_file(output, kMostBytes);
}

}  // namespace isobit::codegen::map

// lld registers every target that LLVM was built with, for link-time optimisation, which we never
// ask of it. Empty functions stand in for the targets that isobit doesn't link. The three that it
// does link are renamed here, so that theirs stay the real ones.
#define AMDGPU LinkedAMDGPU
#define NVPTX LinkedNVPTX
#define X86 LinkedX86
#define ISOBIT_NOTHING_TO_REGISTER(target, part) \
  extern "C" void LLVMInitialize##target##part() {}
#define LLVM_TARGET(target)                      \
  ISOBIT_NOTHING_TO_REGISTER(target, TargetInfo) \
  ISOBIT_NOTHING_TO_REGISTER(target, Target)     \
  ISOBIT_NOTHING_TO_REGISTER(target, TargetMC)   \
  ISOBIT_NOTHING_TO_REGISTER(target, AsmPrinter) \
  ISOBIT_NOTHING_TO_REGISTER(target, AsmParser)
#include <llvm/Config/Targets.def>
