#include "codegen/toolchains/host_module.h"

#include <dlfcn.h>
#include <llvm/ExecutionEngine/RuntimeDyld.h>
#include <llvm/ExecutionEngine/SectionMemoryManager.h>
#include <llvm/Object/ObjectFile.h>

#include "codegen/map/llvm_errors.h"
#include "support/error.h"

namespace isobit::codegen {
namespace {

class CodeMemory : public llvm::SectionMemoryManager {
 public:
  // One reservation for all sections keeps the constants within the code's 32-bit reach.
  CodeMemory() : SectionMemoryManager(nullptr, /*ReserveAlloc=*/true) {}

  // Code for an old CPU calls the C library for what it has no instruction for, such as fmaf.
  uint64_t getSymbolAddress(const std::string& name) override {
    return reinterpret_cast<uint64_t>(dlsym(RTLD_DEFAULT, name.c_str()));
  }

  // Nothing unwinds through a kernel.
  void registerEHFrames(uint8_t*, uint64_t, size_t) override {}
};

}  // namespace

struct HostModule::State {
  CodeMemory memory;
};

HostModule::HostModule(std::string_view object, std::string_view symbol)
    : state_(std::make_unique<State>()) {
  map::throw_on_fatal_llvm_errors();
  // The copy is aligned, as the ELF reader requires.
  const auto bytes = llvm::MemoryBuffer::getMemBufferCopy(object);
  auto file = llvm::object::ObjectFile::createObjectFile(bytes->getMemBufferRef());
  if (!file) {
    fail(ErrorKind::Internal, "can't read host code: {}", llvm::toString(file.takeError()));
  }
  llvm::RuntimeDyld linker(state_->memory, state_->memory);
  linker.loadObject(**file);
  if (!linker.hasError()) linker.resolveRelocations();
  std::string error = linker.hasError() ? linker.getErrorString().str() : "";
  if (!error.empty() || state_->memory.finalizeMemory(&error)) {
    fail(ErrorKind::Environment, "can't load host code: {}", error);
  }
  function_ = linker.getSymbolLocalAddress(symbol);
  if (!function_) fail(ErrorKind::Internal, "host code has no function '{}'", symbol);
}

HostModule::~HostModule() = default;

}  // namespace isobit::codegen
