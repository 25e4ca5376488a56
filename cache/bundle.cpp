#include "cache/bundle.h"

#include "cache/archive.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/files.h"
#include "support/once_map.h"
#include "support/per_process.h"
#include "support/text.h"

namespace isobit::cache {
namespace {

constexpr int64_t kMaxBundleBytes = int64_t{4} << 30;

}  // namespace

Bundle Bundle::read(const std::string& path) {
  Members members = unpack(kBundleFormat, read_file(path, kMaxBundleBytes), path);
  Bundle bundle{members["build"], Table::parse(members["table"], path)};
  for (auto& [name, bytes] : members) {
    // code/KEY/FORMAT/LABEL
    const auto parts = split(name, '/');
    if (parts.size() != 4 || parts[0] != "code") continue;
    bundle.binaries.emplace(parts[1],
                            Binary{std::string(parts[3]), std::string(parts[2]), std::move(bytes)});
  }
  return bundle;
}

std::string Bundle::bytes() const {
  Members members{{"build", build}, {"table", table.text()}};
  for (const auto& [key, binary] : binaries) {
    members[fmt::format("code/{}/{}/{}", key, binary.format, binary.label)] = binary.bytes;
  }
  return pack(kBundleFormat, members);
}

const Bundle* active_bundle() {
  const auto path = text_variable("ISOBIT_BUNDLE");
  if (!path) return nullptr;
  try {
    return &per_process<OnceMap<std::string, Bundle>>().get(*path,
                                                            [&] { return Bundle::read(*path); });
  } catch (const Error& error) {
    fail(error.kind(), "ISOBIT_BUNDLE: {}", error.what());
  }
}

}  // namespace isobit::cache
