// Bundles and cached binaries, which share a container, with a wrong checksum and a right one.

#include "cache/bundle.h"
#include "tests/fuzz/harness.h"

namespace isobit::testing {
namespace {

void rewrite_bundle(const std::string& path) {
  const auto bundle = cache::Bundle::read(path);
  cache::Bundle again;
  const bool is_read =
      accepts([&] { again = cache::Bundle::read(saved_as("again", bundle.bytes())); });
  expect(is_read && again.binaries == bundle.binaries && again.build == bundle.build,
         "a written bundle reads otherwise");
}

}  // namespace

void fuzz(std::string_view input) {
  for (const std::string& bytes : {std::string(input), resealed(input)}) {
    // The seed's key.
    const std::string path = saved_as("version1.bin", bytes);
    accepts([&] { cache::read_binary(path); });
    accepts([&] { rewrite_bundle(path); });
  }
}

}  // namespace isobit::testing
