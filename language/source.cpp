#include "language/source.h"

#include <algorithm>

#include "language/limits.h"
#include "support/error.h"

namespace isobit::language {
namespace {

// A generated kernel may be one long line; show this many bytes on each side of the caret.
constexpr size_t kContextBytes = 100;

bool continues_character(char byte) { return (byte & 0xc0) == 0x80; }

size_t count_characters(std::string_view text) {
  return text.size() - std::ranges::count_if(text, continues_character);
}

// Tabs would move the caret, and other control characters could drive the terminal.
std::string printable(std::string_view text) {
  std::string result(text);
  std::ranges::replace_if(result, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  return result;
}

}  // namespace

Source normalized(Source source) {
  std::string_view text = source.text;
  if (text.size() > kMaxSourceBytes) {
    fail(ErrorKind::Compile, "{} has {} bytes, but kernel text may have {}; split it",
         source.origin, text.size(), kMaxSourceBytes);
  }
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  Source result{std::move(source.origin)};
  char previous = 0;
  for (const char c : text) {
    if (c != '\n' || previous != '\r') result.text += c == '\r' ? '\n' : c;
    previous = c;
  }
  return result;
}

void fail_at(const Source& source, Span span, std::string_view problem, std::string_view remedy) {
  const std::string_view text = source.text;
  const size_t offset = std::min<size_t>(span.offset, text.size());
  const std::string_view before = text.substr(0, offset);
  const size_t line_start = before.rfind('\n') + 1;
  const size_t line_end = std::min(text.find_first_of("\r\n", offset), text.size());
  const std::string line = std::to_string(std::ranges::count(before, '\n') + 1);
  const size_t column = count_characters(before.substr(line_start)) + 1;

  size_t first = offset - std::min(offset - line_start, kContextBytes);
  size_t last = std::min(line_end, offset + kContextBytes);
  while (first < offset && continues_character(text[first])) ++first;
  while (last < line_end && continues_character(text[last])) ++last;
  const size_t indent = count_characters(before.substr(first));
  const size_t width =
      count_characters(text.substr(offset, std::min<size_t>(span.length, last - offset)));

  const std::string margin(line.size(), ' ');
  fail(ErrorKind::Compile, "{}:{}:{}: {}\n {} | {}\n {} | {}^{}\n {} = {}", source.origin, line,
       column, problem, line, printable(text.substr(first, last - first)), margin,
       std::string(indent, ' '), std::string(std::max<size_t>(width, 1) - 1, '~'), margin, remedy);
}

}  // namespace isobit::language
