#include "codegen/toolchains/amd_tools.h"

#include <dlfcn.h>

#include <filesystem>
#include <memory>

#include "codegen/toolchains/device_headers.h"
#include "codegen/toolchains/hiprtc.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/files.h"
#include "support/shared_library.h"

namespace isobit::codegen {
namespace {

constexpr int kNewestMajor = 9;

SharedLibrary find_hiprtc() {
  if (const auto path = text_variable("ISOBIT_HIPRTC")) {
    if (auto library = SharedLibrary::open({*path})) return *library;
    fail(ErrorKind::Environment, "ISOBIT_HIPRTC is {}, which can't be loaded", *path);
  }
  if (auto library = SharedLibrary::open(rocm_library_candidates("hiprtc"))) return *library;
  fail(ErrorKind::Environment,
       "`dot` on an AMD GPU needs hipRTC from ROCm 6 or later, and there is no libhiprtc in this "
       "process, under ROCM_PATH, on the library path or in /opt/rocm; install ROCm, or set "
       "ISOBIT_HIPRTC to the library's path");
}

// hiprtcVersion says 9.0 in every release, and PyTorch ships the file with no version in its name.
// The loader also knows a library by its soname, which ends in ROCm's major version.
int major_version(const void* create) {
  for (int major = kNewestMajor; major > 0; --major) {
    const std::string soname = fmt::format("libhiprtc.so.{}", major);
    const std::unique_ptr<void, int (*)(void*)> loaded(
        dlopen(soname.c_str(), RTLD_LAZY | RTLD_NOLOAD), dlclose);
    if (loaded && dlsym(loaded.get(), "hiprtcCreateProgram") == create) return major;
  }
  return 0;
}

std::filesystem::path file_of(const void* symbol) {
  Dl_info info{};
  dladdr(symbol, &info);
  std::error_code ignored;
  return std::filesystem::canonical(info.dli_fname, ignored);
}

// The file's own name and size tell releases of one major version apart.
std::string describe_file(const std::filesystem::path& file) {
  std::error_code ignored;
  return fmt::format("{}, {} bytes", file.filename().string(),
                     std::filesystem::file_size(file, ignored));
}

// hipRTC opens its compiler by name alone, and calls through a null pointer if that fails.
bool load_comgr(const std::filesystem::path& hiprtc) {
  std::vector<std::string> candidates = matching_files(hiprtc.parent_path(), "libamd_comgr.so*");
  candidates.insert(candidates.end(), {"libamd_comgr.so.3", "libamd_comgr.so.2"});
  return SharedLibrary::open(candidates).has_value();
}

struct Hiprtc : HiprtcFunctions {
  int major;
  std::filesystem::path file;
  std::string version;

  explicit Hiprtc(const SharedLibrary& library) {
#define ISOBIT_RESOLVE(member, symbol, parameters) library.require(member, #symbol);
    ISOBIT_HIPRTC_FUNCTIONS(ISOBIT_RESOLVE)
#undef ISOBIT_RESOLVE
    library.require(describe, "hiprtcGetErrorString");
    const auto* address = reinterpret_cast<const void*>(create);
    major = major_version(address);
    file = file_of(address);
    version = fmt::format("{} ({})", major > 0 ? std::to_string(major) : "of an unknown version",
                          describe_file(file));
  }
};

const Hiprtc& hiprtc() {
  static const Hiprtc loaded(find_hiprtc());
  return loaded;
}

// hipRTC crashes on an architecture that it doesn't know.
void require_support(const Hiprtc& api, const Target& target) {
  if (api.major >= target.oldest_toolchain) return;
  fail(ErrorKind::Environment,
       "hipRTC {} is too old for {}; install ROCm {} or later, or set ISOBIT_HIPRTC to its "
       "libhiprtc",
       api.version, target.name, target.oldest_toolchain);
}

}  // namespace

std::vector<std::string> rocm_library_candidates(std::string_view name) {
  const std::string stem = fmt::format("lib{}.so", name);
  std::vector<std::string> candidates;
  const auto add_folder = [&](const std::string& folder) {
    for (const std::string& pattern : {stem + ".[0-9]", stem}) {
      std::ranges::move(matching_files(folder, pattern), std::back_inserter(candidates));
    }
  };
  for (const std::string& library : loaded_libraries()) {
    if (library.find("/" + stem) != std::string::npos)
      candidates.insert(candidates.begin(), library);
    const size_t runtime = library.find("/libamdhip64.so");
    if (runtime != std::string::npos) add_folder(library.substr(0, runtime));
  }
  for (const char* variable : {"ROCM_PATH", "CONDA_PREFIX"}) {
    if (const auto root = text_variable(variable)) add_folder(*root + "/lib");
  }
  candidates.insert(candidates.end(), {stem + ".7", stem + ".6"});
  add_folder("/opt/rocm/lib");
  return candidates;
}

std::string hiprtc_version() { return hiprtc().version; }

std::string compile_hip(std::string_view source, const Target& target,
                        const std::vector<std::string>& options) {
  const Hiprtc& api = hiprtc();
  require_support(api, target);
  static const bool has_comgr = load_comgr(api.file);
  if (!has_comgr) {
    fail(ErrorKind::Environment,
         "{} needs libamd_comgr, which is neither beside it nor on the library path; install "
         "ROCm's comgr",
         api.file.string());
  }
  const std::string architecture = fmt::format("--offload-arch={}", target.name);
  std::vector<const char*> flags{architecture.c_str()};
  for (const std::string& option : options) flags.push_back(option.c_str());

  void* program = nullptr;
  DeviceHeaders headers = device_headers();
  int status = api.create(&program, std::string(source).c_str(), "kernel.hip",
                          static_cast<int>(headers.names.size()), headers.texts.data(),
                          headers.names.data());
  const std::unique_ptr<void*, int (*)(void**)> owner(program ? &program : nullptr, api.destroy);
  if (status == 0) status = api.compile(program, static_cast<int>(flags.size()), flags.data());
  if (status == 0) return fetch_result(program, api.code_size, api.code);
  fail(status == kHiprtcOutOfMemory ? ErrorKind::OutOfMemory : ErrorKind::Environment,
       "hipRTC {} can't compile for {}: {}\n{}", api.version, target.name, api.describe(status),
       program ? fetch_result(program, api.log_size, api.log).c_str() : "");
}

}  // namespace isobit::codegen
