// A bundle: schedules and their binaries in one read-only file, for machines that don't compile.
#pragma once

#include <map>
#include <string>

#include "cache/binaries.h"
#include "cache/table.h"

namespace isobit::cache {

struct Bundle {
  std::string build;  // Of the isobit that made it. Other builds can't use the binaries.
  Table table;
  std::map<std::string, Binary, std::less<>> binaries;

  // Throws ErrorKind::Argument if the file is missing, damaged or too new.
  static Bundle read(const std::string& path);
  std::string bytes() const;
};

// The bundle that ISOBIT_BUNDLE names, read once, or null.
const Bundle* active_bundle();

}  // namespace isobit::cache
