#include "codegen/map/hsaco.h"

#include <lld/Common/Driver.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <system_error>

#include "support/error.h"

LLD_HAS_DRIVER(elf)

namespace isobit::codegen::map {
namespace {

// lld wants a path. This has one without needing a writable folder, and leaves nothing behind.
class MemoryFile {
 public:
  MemoryFile() : descriptor_(memfd_create("isobit", MFD_CLOEXEC)) {
    if (descriptor_ < 0) {
      fail(ErrorKind::Environment, "can't make a file in memory to link AMD code: {}",
           std::generic_category().message(errno));
    }
  }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() { close(descriptor_); }

  const char* path() const { return path_.c_str(); }

 private:
  int descriptor_;
  std::string path_ = fmt::format("/proc/self/fd/{}", descriptor_);
};

}  // namespace

std::string link_hsaco(std::string_view object) {
  const MemoryFile input;

  std::ofstream(input.path(), std::ios::binary) << object;

  static bool can_run = true;
  if (!can_run)
    fail(ErrorKind::Internal, "lld failed earlier, and can't run in this process again");
  std::string log;
  std::string linked;
  llvm::raw_string_ostream errors(log);
  llvm::raw_string_ostream output(linked);
  const lld::Result result =
      lld::lldMain({"ld.lld", "-shared", "--no-undefined", "--threads=1", input.path(), "-o", "-"},
                   output, errors, {{lld::Gnu, &lld::elf::link}});
  can_run = result.canRunAgain;
  if (result.retCode != 0) fail(ErrorKind::Environment, "lld couldn't link AMD code: {}", log);
  return linked;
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
