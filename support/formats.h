// The formats that isobit stores, each with its version. A file from a newer isobit is refused by
// name, and never written over.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "isobit/error.h"

namespace isobit {

struct StoredFormat {
  std::string_view name;
  int version;
};

inline constexpr StoredFormat kBinaryFormat{"binary", 1};
inline constexpr StoredFormat kBundleFormat{"bundle", 1};
inline constexpr StoredFormat kRecordsFormat{"records", 1};
inline constexpr StoredFormat kRunFormat{"run", 1};
inline constexpr StoredFormat kTableFormat{"table", 1};
inline constexpr StoredFormat kWorkloadFormat{"workload", 1};

// How a file names its format: "isobit-table".
std::string tag_of(StoredFormat format);

class NewerFormat : public Error {
 public:
  NewerFormat(StoredFormat format, int64_t version, std::string_view origin);
};

// Throws NewerFormat if this isobit doesn't know the version yet.
void refuse_if_newer(StoredFormat format, int64_t version, std::string_view origin);

// The same for a file of any of the formats that is about to be written. It may be missing.
void refuse_to_overwrite_newer(const std::string& path);

// The name of the format that a file claims to have. Empty if none, or if it is a pipe or missing.
std::string_view format_name_of(const std::string& path);

// For a file that couldn't be read: throws ErrorKind::Argument if it has another of the formats.
void refuse_another_format(const std::string& path, StoredFormat wanted);

}  // namespace isobit
