// isobit compile: shows any form that a kernel takes as it is compiled, for any target, with no
// GPU.

#include <unistd.h>

#include "output_path.h"
#include "selection.h"
#include "support/error.h"
#include "support/files.h"

namespace isobit::cli {
namespace {

void write_text(const std::vector<Artifact>& artifacts, Emit emit, const std::string& path) {
  std::string text;
  for (const Artifact& artifact : artifacts) {
    if (artifacts.size() > 1) {
      text += fmt::format("{} {}\n", emit == Emit::Llvm ? ";" : "//", artifact.name);
    }
    text += artifact.bytes;
    if (!text.ends_with('\n')) text += '\n';
  }
  if (path.empty()) return fmt::print("{}", text);
  write_file(path, text);
}

// The first launch's code goes to the path, and the others' beside it: a.cubin, a.2.cubin, ...
void write_binaries(const std::vector<Artifact>& artifacts, const std::string& path) {
  if (path.empty()) {
    if (artifacts.size() > 1 || isatty(STDOUT_FILENO) != 0) {
      fail(ErrorKind::Argument, "the output is binary, a file for each launch; give -o PATH");
    }
    return fmt::print("{}", artifacts.at(0).bytes);
  }
  const size_t dot = path.find_last_of("./");
  const size_t stem = dot == std::string::npos || path[dot] == '/' ? path.size() : dot;
  for (size_t i = 0; i < artifacts.size(); ++i) {
    std::string file = path;
    if (i > 0) file.insert(stem, fmt::format(".{}", i + 1));
    write_file(file, artifacts[i].bytes);
    if (artifacts.size() > 1) fmt::print(stderr, "{}: {}\n", file, artifacts[i].name);
  }
}

ExitStatus run_compile(const Arguments& arguments) {
  check_output_path(arguments);
  const Emit emit = arguments.has("--emit") ? parse_emit(arguments.text("--emit")) : Emit::Ir;
  Kernel kernel = Kernel::load(arguments.text("KERNEL"));
  if (arguments.has("--schedule")) kernel = kernel.with_schedule(arguments.text("--schedule"));
  const auto bindings = expand_settings(kernel.signature(), arguments.list("--set"));
  if (bindings.size() > 1) fail(ErrorKind::Argument, "compile takes one value for each --set");
  const std::string target =
      arguments.has("--target") ? arguments.text("--target") : devices().front().target;
  const std::vector<Artifact> artifacts = kernel.compile(bindings.front(), target, emit);
  if (emit == Emit::Cubin || emit == Emit::Hsaco) {
    write_binaries(artifacts, arguments.text("--out"));
  } else {
    write_text(artifacts, emit, arguments.text("--out"));
  }
  return kFine;
}

const Registration kCompile(
    {"compile",
     "Print any form that a kernel takes as it is compiled; it needs no GPU",
     {{"KERNEL", "", "A shipped kernel, or path.kern[:name]", Option::Required},
      {"--set", "NAME=VALUE", "A size or a dtype; dyn sizes default to 128", Option::Any},
      {"--target", "NAME",
       "sm_90a, gfx942, host, ..., or a SKU such as sm_90a-132 (the best device's)"},
      {"--emit", "FORM",
       "ir (the default), mlir, source, llvm, ptx, cubin or hsaco; or report, for the launches, "
       "the workspace and the missed fusions"},
      {"--out", "PATH", "Write to a file"},
      schedule_option()},
     run_compile});

}  // namespace
}  // namespace isobit::cli
