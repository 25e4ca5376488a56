#include "codegen/map/backend.h"

#include <llvm-c/Core.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/IR/LLVMContext.h>
#include <llvm/IR/Module.h>

#include <algorithm>
#include <mutex>
#include <shared_mutex>

#include "codegen/map/hsaco.h"
#include "codegen/map/llvm_errors.h"
#include "codegen/map/packed_integers.h"
#include "support/error.h"
#include "support/text.h"

namespace isobit::codegen::map {
namespace {

// The emitter has already unrolled, vectorised and hoisted, so most of -O2 would find nothing.
constexpr const char* kPasses =
    "function(early-cse,instcombine<no-verify-fixpoint>,simplifycfg,correlated-propagation,"
    "aggressive-instcombine,loop-mssa(licm),early-cse<memssa>,instcombine<no-verify-fixpoint>,"
    "adce)";

// Code object version 6, the default, needs ROCm 6.3.
constexpr uint32_t kAmdCodeObjectVersion = 500;

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, void (*)(Handle)>;

std::string take_message(char* message) { return Owned<char*>(message, LLVMDisposeMessage).get(); }

struct Processor {
  std::string triple;
  std::string name;
  std::string features;
};

Processor host_processor() {
  // LLVM lists the features in the order of a hash table.
  const std::string unordered = take_message(LLVMGetHostCPUFeatures());
  std::vector<std::string_view> features = split(unordered, ',');
  std::ranges::sort(features);
  Processor host{LLVM_HOST_TRIPLE, take_message(LLVMGetHostCPUName())};
  for (const std::string_view feature : features) {
    host.features += fmt::format("{}{}", host.features.empty() ? "" : ",", feature);
  }
  return host;
}

Vendor vendor_of_code(const Target& target) {
  return target.emulated ? Vendor::Host : target.vendor;
}

Processor processor_of(const Target& target) {
  const std::string name(target.name);
  if (vendor_of_code(target) == Vendor::Nvidia) {
    // The older the PTX, the more drivers load it.
    return {"nvptx64-nvidia-cuda", name, fmt::format("+ptx{}", target.oldest_toolchain)};
  }
  // v_fma_mix would stand in for a product that is narrowed to f16, and it turns -0 into +0.
  if (vendor_of_code(target) == Vendor::Amd) return {"amdgcn-amd-amdhsa", name, "-fma-mix-insts"};
  static const Processor host = host_processor();
  return host;
}

void register_nvptx() {
  LLVMInitializeNVPTXTargetInfo();
  LLVMInitializeNVPTXTarget();
  LLVMInitializeNVPTXTargetMC();
  LLVMInitializeNVPTXAsmPrinter();
}

void register_amdgpu() {
  LLVMInitializeAMDGPUTargetInfo();
  LLVMInitializeAMDGPUTarget();
  LLVMInitializeAMDGPUTargetMC();
  LLVMInitializeAMDGPUAsmPrinter();
}

void register_host() {
  LLVMInitializeNativeTarget();
  LLVMInitializeNativeAsmPrinter();
}

// Registers the back end on first use. LLVM's registry has no lock of its own.
LLVMTargetRef find_backend(Vendor vendor, const std::string& triple) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  static LLVMTargetRef backends[3];
  LLVMTargetRef& backend = backends[static_cast<int>(vendor)];
  if (backend) return backend;
  (vendor == Vendor::Nvidia ? register_nvptx
   : vendor == Vendor::Amd  ? register_amdgpu
                            : register_host)();
  char* error = nullptr;
  if (LLVMGetTargetFromTriple(triple.c_str(), &backend, &error)) {
    fail(ErrorKind::Environment, "LLVM can't compile for {}: {}", triple, take_message(error));
  }
  return backend;
}

// Compilations share it. Linking AMD code takes it alone.
std::shared_mutex llvm_state;

// One module, translated and optimised.
class Compilation {
 public:
  Compilation(MlirModule& source, const Target& target) {
    throw_on_fatal_llvm_errors();
    // Without a handler, LLVM prints an error and exits.
    LLVMContextSetDiagnosticHandler(llvm::wrap(context_.get()), collect_error, &errors_);
    const Processor processor = processor_of(target);
    machine_.reset(LLVMCreateTargetMachine(find_backend(vendor_of_code(target), processor.triple),
                                           processor.triple.c_str(), processor.name.c_str(),
                                           processor.features.c_str(), LLVMCodeGenLevelDefault,
                                           LLVMRelocPIC, LLVMCodeModelDefault));
    run([&] { module_ = source.translate(*context_); });
    LLVMSetTarget(module(), processor.triple.c_str());
    const Owned<LLVMTargetDataRef> layout(LLVMCreateTargetDataLayout(machine_.get()),
                                          LLVMDisposeTargetData);
    LLVMSetModuleDataLayout(module(), layout.get());
    if (vendor_of_code(target) == Vendor::Amd) {
      module_->addModuleFlag(llvm::Module::Error, "amdhsa_code_object_version",
                             kAmdCodeObjectVersion);
    }
    const Owned<LLVMPassBuilderOptionsRef> options(LLVMCreatePassBuilderOptions(),
                                                   LLVMDisposePassBuilderOptions);
    run([&] { LLVMCantFail(LLVMRunPasses(module(), kPasses, machine_.get(), options.get())); });
  }

  std::string print() const { return take_message(LLVMPrintModuleToString(module())); }

  std::string emit(LLVMCodeGenFileType type) {
    LLVMMemoryBufferRef buffer = nullptr;
    run([&] {
      char* error = nullptr;
      if (LLVMTargetMachineEmitToMemoryBuffer(machine_.get(), module(), type, &error, &buffer)) {
        errors_ += take_message(error);
      }
    });
    const Owned<LLVMMemoryBufferRef> owner(buffer, LLVMDisposeMemoryBuffer);
    if (!errors_.empty()) fail(ErrorKind::Internal, "LLVM failed: {}", errors_);
    return {LLVMGetBufferStart(buffer), LLVMGetBufferSize(buffer)};
  }

 private:
  static void collect_error(LLVMDiagnosticInfoRef info, void* errors) {
    if (LLVMGetDiagInfoSeverity(info) != LLVMDSError) return;
    *static_cast<std::string*>(errors) += take_message(LLVMGetDiagInfoDescription(info));
  }

  LLVMModuleRef module() const { return llvm::wrap(module_.get()); }

  void run(const std::function<void()>& passes) {
    try {
      passes();
    } catch (...) {
      // A fatal error leaves them in no state to be destroyed.
      std::ignore = std::pair(module_.release(), context_.release());
      throw;
    }
  }

  std::shared_lock<std::shared_mutex> lock_{llvm_state};
  std::string errors_;
  Owned<LLVMTargetMachineRef> machine_{nullptr, LLVMDisposeTargetMachine};
  std::unique_ptr<llvm::LLVMContext> context_ = std::make_unique<llvm::LLVMContext>();
  std::unique_ptr<llvm::Module> module_;
};

}  // namespace

std::string describe_processor(const Target& target) {
  const Processor processor = processor_of(target);
  return fmt::format("{} {} {}", processor.triple, processor.name, processor.features);
}

std::string llvm_version() { return "LLVM " LLVM_VERSION_STRING; }

std::string llvm_listing(MlirModule& module, const Target& target) {
  return Compilation(module, target).print();
}

Code compile(MlirModule& module, const Target& target) {
  const Vendor vendor = vendor_of_code(target);
  const bool is_ptx = vendor == Vendor::Nvidia;
  std::string bytes = Compilation(module, target).emit(is_ptx ? LLVMAssemblyFile : LLVMObjectFile);
  if (is_ptx) return {Code::Ptx, split_packed_integers(bytes)};
  if (vendor != Vendor::Amd) return {Code::HostObject, std::move(bytes)};
  const std::scoped_lock lock(llvm_state);
  return {Code::Hsaco, link_hsaco(bytes)};
}

}  // namespace isobit::codegen::map
