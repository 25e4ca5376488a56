// Cuts kernel text into tokens. Line breaks are white space, and `#` starts a comment.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "language/source.h"

namespace isobit::language {

struct Token {
  enum Kind : uint8_t { Name, Keyword, Symbol, Integer, Float, End } kind = End;
  std::string_view text;
  Span span;
  int64_t value = 0;  // An Integer, or the bits of a Float.
};

// The last token is an End. The tokens point into `source`.
std::vector<Token> tokenize(const Source& source);

// The text of a span on one line, without its comments.
std::string text_of(const Source& source, Span span);

// The comment lines directly above the line where `span` starts, joined.
std::string comment_above(const Source& source, Span span);

}  // namespace isobit::language
