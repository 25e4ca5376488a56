#include "output_path.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "support/error.h"
#include "support/files.h"

namespace isobit::cli {
namespace {

// A terminal or a pipe may be both read and written.
bool is_same_file(const std::string& one, const std::string& other) {
  struct stat first{};
  struct stat second{};
  return stat(one.c_str(), &first) == 0 && stat(other.c_str(), &second) == 0 &&
         S_ISREG(first.st_mode) && first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

std::vector<std::string> inputs_of(const Arguments& arguments) {
  std::vector<std::string> paths;
  for (const std::string& kernel : arguments.list("KERNEL")) {
    paths.insert(paths.end(), {kernel, kernel.substr(0, kernel.rfind(':'))});
  }
  for (const std::string& model : arguments.list("--model")) {
    paths.insert(paths.end(), {model, model + "/config.json"});
  }
  return paths;
}

void refuse_another_kind(const std::string& path, std::optional<StoredFormat> written) {
  if (size_of_file(path) == 0) return;
  const std::string_view found = format_name_of(path);
  if (found == (written ? written->name : "")) return;
  fail(ErrorKind::Argument,
       "--out is '{}', which is {} {} and would be lost; remove it, or name another file", path,
       found.empty() ? "no" : "a", found.empty() ? written->name : found);
}

}  // namespace

void check_output_path(const Arguments& arguments, std::optional<StoredFormat> written) {
  if (!arguments.has("--out")) return;
  const std::string path = arguments.text("--out");
  const std::string folder = path.substr(0, path.rfind('/') + 1) + ".";
  const bool exists = access(path.c_str(), F_OK) == 0;
  if (access((path + "/.").c_str(), F_OK) == 0) {
    fail(ErrorKind::Argument, "--out is '{}', a folder; name a file", path);
  }
  for (const std::string& input : inputs_of(arguments)) {
    if (is_same_file(path, input)) {
      fail(ErrorKind::Argument, "--out is '{}', which this command reads; name another file", path);
    }
  }
  if (access((exists ? path : folder).c_str(), W_OK) != 0) {
    fail(ErrorKind::Argument, "{} can't be written: {}", path, std::strerror(errno));
  }
  refuse_to_overwrite_newer(path);
  refuse_another_kind(path, written);
}

}  // namespace isobit::cli
