#include "tests/fuzz/harness.h"

#include <fmt/core.h>

#include <cstdint>
#include <cstdlib>

#include "isobit/error.h"
#include "support/files.h"
#include "support/hash.h"
#include "tests/common/scratch.h"

namespace isobit::testing {

bool accepts(FunctionRef<void()> read) {
  try {
    read();
    return true;
  } catch (const Error& error) {
    expect(error.kind() != ErrorKind::Internal, error.what());
    return false;
  }
}

void expect(bool holds, std::string_view what) {
  if (holds) return;
  fmt::print(stderr, "finding: {}\n", what);
  std::abort();
}

std::string saved_as(std::string_view name, std::string_view bytes) {
  static const ScratchFolder folder;
  std::string path = folder.path() / name;
  // Replacing a file makes ext4 flush the new one.
  std::filesystem::remove(path);
  write_file(path, bytes);
  return path;
}

std::string resealed(std::string_view archive) {
  const size_t checksum = archive.find('\n') + 1;
  const std::string_view body = archive.substr(archive.find('\n', checksum) + 1);
  return fmt::format("{}{}\n{}", archive.substr(0, checksum), hash_bytes(body), body);
}

}  // namespace isobit::testing

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace isobit::testing;
  accepts([&] { fuzz({reinterpret_cast<const char*>(data), size}); });
  return 0;
}
