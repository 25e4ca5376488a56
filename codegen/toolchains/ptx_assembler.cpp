// PTX to a cubin on a machine with no driver: by nvJitLink, or else by the toolkit's ptxas.
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <memory>

#include "codegen/toolchains/nvidia_search.h"
#include "codegen/toolchains/nvidia_tools.h"
#include "support/error.h"
#include "support/files.h"
#include "support/shared_library.h"

namespace isobit::codegen {
namespace {

class JitLink {
 public:
  // Versions before 12.3 have only symbols with a version in their names, and are passed over.
  static std::optional<JitLink> find() {
    const auto library = find_cuda_library("nvJitLink", "nvjitlink");
    JitLink link;
    if (library) library->find(link.create_, "nvJitLinkCreate");
    if (!link.create_) return std::nullopt;
    link.name = library->name();
    library->require(link.add_, "nvJitLinkAddData");
    library->require(link.complete_, "nvJitLinkComplete");
    library->require(link.cubin_size_, "nvJitLinkGetLinkedCubinSize");
    library->require(link.cubin_, "nvJitLinkGetLinkedCubin");
    library->require(link.log_size_, "nvJitLinkGetErrorLogSize");
    library->require(link.log_, "nvJitLinkGetErrorLog");
    library->require(link.destroy_, "nvJitLinkDestroy");
    return link;
  }

  std::string assemble(const std::string& ptx, const std::string& architecture) const {
    constexpr int kPtxInput = 2;
    // Its cache would start the driver, if there is one.
    std::array options{architecture.c_str(), "-no-cache"};
    void* link = nullptr;
    if (create_(&link, options.size(), options.data()) != 0) {
      fail(ErrorKind::Environment, "{} doesn't know {}; install a newer one", name, architecture);
    }
    const std::unique_ptr<void*, int (*)(void**)> owner(&link, destroy_);
    if (add_(link, kPtxInput, ptx.c_str(), ptx.size() + 1, "kernel.ptx") != 0 ||
        complete_(link) != 0) {
      fail(ErrorKind::Environment, "{} can't assemble the kernel: {}", name,
           fetch_result(link, log_size_, log_).c_str());
    }
    return fetch_result(link, cubin_size_, cubin_);
  }

  std::string name;

 private:
  using GetSize = int (*)(void* link, size_t* size);
  using GetBytes = int (*)(void* link, char* bytes);

  int (*create_)(void** link, uint32_t count, const char** options) = nullptr;
  int (*add_)(void* link, int type, const void* data, size_t size, const char* name) = nullptr;
  int (*complete_)(void* link) = nullptr;
  int (*destroy_)(void** link) = nullptr;
  GetSize cubin_size_ = nullptr;
  GetBytes cubin_ = nullptr;
  GetSize log_size_ = nullptr;
  GetBytes log_ = nullptr;
};

const std::optional<JitLink>& jit_link() {
  static const std::optional<JitLink> found = JitLink::find();
  return found;
}

// A file that a child can open by name, and that needs no writable disk.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view bytes = {}) : descriptor_(memfd_create("ptx", MFD_CLOEXEC)) {
    if (::write(descriptor_, bytes.data(), bytes.size()) == std::ssize(bytes)) return;
    ::close(descriptor_);
    fail(ErrorKind::Environment, "can't make a file in memory for ptxas");
  }
  MemoryFile(const MemoryFile&) = delete;
  ~MemoryFile() { ::close(descriptor_); }

  int descriptor() const { return descriptor_; }
  std::string path() const { return fmt::format("/proc/{}/fd/{}", getpid(), descriptor_); }
  std::string bytes() const { return read_file(path(), int64_t{1} << 30); }

 private:
  int descriptor_;
};

bool run_program(std::vector<std::string> words, const MemoryFile& errors) {
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, errors.descriptor(), STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  while (error == 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  return error == 0 && status == 0;
}

}  // namespace

std::string ptx_assembler() {
  if (jit_link()) return jit_link()->name;
  const auto programs = program_candidates("ptxas");
  if (!programs.empty()) return programs.front();
  fail(ErrorKind::Environment,
       "making a cubin with no GPU needs nvJitLink or ptxas, and neither was found; "
       "run `pip install nvidia-nvjitlink`, or set CUDA_HOME");
}

std::string run_ptxas(const std::string& program, std::string_view ptx, const Target& target) {
  const MemoryFile input(ptx);
  const MemoryFile output;
  const MemoryFile errors;
  const bool succeeded = run_program(
      {program, fmt::format("-arch={}", target.name), "-o", output.path(), input.path()}, errors);
  std::string cubin = output.bytes();
  // A process that ignores SIGCHLD never learns its children's statuses.
  if (!succeeded || cubin.empty()) {
    fail(ErrorKind::Environment, "{} can't assemble the kernel: {}", program, errors.bytes());
  }
  return cubin;
}

std::optional<std::string> assemble_ptx(std::string_view ptx, const Target& target) {
  if (jit_link())
    return jit_link()->assemble(std::string(ptx), fmt::format("-arch={}", target.name));
  const auto programs = program_candidates("ptxas");
  if (programs.empty()) return std::nullopt;
  return run_ptxas(programs.front(), ptx, target);
}

}  // namespace isobit::codegen
