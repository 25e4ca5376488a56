// Kernel text, places in it, and errors that point at them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace isobit::language {

struct Source {
  std::string origin;  // What errors call it: a path, or "<source>".
  std::string text;
};

// Drops a byte-order mark, and ends every line with a line feed, as the lexer needs. Throws
// ErrorKind::Compile if the text is too long.
Source normalized(Source source);

// Bytes of a kernel's own source. Code inlined from the prelude has the span of its call.
struct Span {
  uint32_t offset = 0;
  uint32_t length = 0;
};

// Throws ErrorKind::Compile with the place, the problem, the line, a caret and the remedy.
[[noreturn]] void fail_at(const Source& source, Span span, std::string_view problem,
                          std::string_view remedy);

}  // namespace isobit::language
