// The container of cached binaries and of bundles: named byte strings under a version and a
// checksum.
//
//   isobit-KIND VERSION
//   the hash of all that follows
//   SIZE NAME, a line feed, then SIZE bytes; for each member
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "isobit/error.h"

namespace isobit::cache {

// A name may hold anything but a line feed.
using Members = std::map<std::string, std::string, std::less<>>;

// A file from a newer isobit, which must be left as it is.
class NewerFormat : public Error {
 public:
  NewerFormat(std::string_view origin, std::string_view kind, int64_t version);
};

std::string pack(std::string_view kind, const Members& members);

// Throws NewerFormat, or ErrorKind::Argument if the bytes are damaged or of another kind.
Members unpack(std::string_view kind, std::string_view bytes, std::string_view origin);

}  // namespace isobit::cache
