#include "codegen/toolchains/nvidia_tools.h"

#include <memory>

#include "codegen/toolchains/device_headers.h"
#include "codegen/toolchains/nvidia_search.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/files.h"
#include "support/shared_library.h"

namespace isobit::codegen {
namespace {

constexpr int kOutOfMemory = 1;
constexpr int kInvalidOption = 5;
constexpr int kCompilationFailed = 6;

SharedLibrary find_nvrtc() {
  if (const auto path = text_variable("ISOBIT_NVRTC")) {
    if (auto library = SharedLibrary::open({*path})) return *library;
    fail(ErrorKind::Environment, "ISOBIT_NVRTC is {}, which can't be loaded", *path);
  }
  if (auto library = find_cuda_library("nvrtc", "cuda_nvrtc")) return *library;
  fail(ErrorKind::Environment,
       "`dot` on an NVIDIA GPU needs NVRTC 12 or later, and there is no libnvrtc in this process, "
       "in Python's nvidia packages, under CUDA_HOME, on the library path or in /usr/local/cuda; "
       "run `pip install nvidia-cuda-nvrtc`, or set ISOBIT_NVRTC to the library's path");
}

struct Nvrtc {
  struct Result {
    int (*size)(void* program, size_t* size);
    int (*bytes)(void* program, char* bytes);

    std::string of(void* program) const { return fetch_result(program, size, bytes); }

    std::string text_of(void* program) const {
      std::string text = of(program);
      if (text.ends_with('\0')) text.pop_back();
      return text;
    }
  };

  int (*create)(void** program, const char* source, const char* name, int headers,
                const char* const* contents, const char* const* names);
  int (*compile)(void* program, int count, const char* const* options);
  int (*destroy)(void** program);
  const char* (*describe)(int status);
  Result log, ptx, cubin;
  std::string path;
  CudaVersion version;

  explicit Nvrtc(const SharedLibrary& library) : path(library.name()) {
    int (*get_version)(int* major, int* minor) = nullptr;
    library.require(get_version, "nvrtcVersion");
    library.require(create, "nvrtcCreateProgram");
    library.require(compile, "nvrtcCompileProgram");
    library.require(destroy, "nvrtcDestroyProgram");
    library.require(describe, "nvrtcGetErrorString");
    library.require(log.size, "nvrtcGetProgramLogSize");
    library.require(log.bytes, "nvrtcGetProgramLog");
    library.require(ptx.size, "nvrtcGetPTXSize");
    library.require(ptx.bytes, "nvrtcGetPTX");
    library.require(cubin.size, "nvrtcGetCUBINSize");
    library.require(cubin.bytes, "nvrtcGetCUBIN");
    get_version(&version.major, &version.minor);
    if (version.major < 12) {
      fail(ErrorKind::Environment, "{} is NVRTC {}.{}; set ISOBIT_NVRTC to version 12 or later",
           library.name(), version.major, version.minor);
    }
    // NVRTC opens this by name alone, which fails where its folder isn't on the library path.
    if (const size_t slash = library.name().rfind('/'); slash != std::string::npos) {
      SharedLibrary::open(
          matching_files(library.name().substr(0, slash),
                         fmt::format("libnvrtc-builtins.so.{}.{}", version.major, version.minor)));
    }
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc loaded(find_nvrtc());
  return loaded;
}

[[noreturn]] void fail_to_compile(int status, const Target& target, std::string_view log) {
  if (status == kCompilationFailed) {
    fail(ErrorKind::Internal, "NVRTC {} rejected generated code; please report it:\n{}",
         nvrtc_version(), log);
  }
  fail(status == kOutOfMemory ? ErrorKind::OutOfMemory : ErrorKind::Environment,
       "NVRTC {} can't compile for {}{}: {}\n{}", nvrtc_version(), target.name,
       status == kInvalidOption ? ", so install a newer one" : "", nvrtc().describe(status), log);
}

}  // namespace

std::string nvrtc_version() {
  return fmt::format("{}.{}", nvrtc().version.major, nvrtc().version.minor);
}

std::string usable_nvrtc_version() {
  const std::optional<CudaVersion> driver = installed_driver_version();
  if (!driver || runs_code_of(*driver, nvrtc().version)) return nvrtc_version();
  fail(ErrorKind::Environment,
       "{0} is NVRTC {1}, whose code the driver, for CUDA {2}.{3}, can't load; install NVRTC {2} "
       "(`pip install nvidia-cuda-nvrtc{4}`) or a newer driver",
       nvrtc().path, nvrtc_version(), driver->major, driver->minor,
       driver->major == 12 ? "-cu12" : fmt::format("=={}.*", driver->major));
}

NvrtcOutput compile_cuda(std::string_view source, const Target& target,
                         const std::vector<std::string>& options) {
  const Nvrtc& api = nvrtc();
  const std::string architecture = fmt::format("--gpu-architecture={}", target.name);
  std::vector<const char*> flags{architecture.c_str(), "--ptxas-options=--verbose"};
  // NVRTC's own cache starts the driver, after which a forked child can't use the GPU.
  if (api.version >= CudaVersion{12, 9}) flags.push_back("--no-cache");
  for (const std::string& option : options) flags.push_back(option.c_str());

  void* program = nullptr;
  const DeviceHeaders headers = device_headers();
  int status = api.create(&program, std::string(source).c_str(), "kernel.cu",
                          static_cast<int>(headers.names.size()), headers.texts.data(),
                          headers.names.data());
  if (status != 0) fail_to_compile(status, target, "");
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, api.destroy);
  status = api.compile(program, static_cast<int>(flags.size()), flags.data());
  std::string log = api.log.text_of(program);
  if (status != 0) fail_to_compile(status, target, log);
  return {api.ptx.text_of(program), api.cubin.of(program), std::move(log)};
}

}  // namespace isobit::codegen
