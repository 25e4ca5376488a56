// decode_text(): the encodings and line ends that editors and shells save.
#include "support/error.h"
#include "support/files.h"

namespace isobit {
namespace {

enum class Encoding { Utf8, Utf16Little, Utf16Big };

// Without a byte-order mark, UTF-16 shows in the zero half of the first character: all our formats
// begin with an ASCII one.
Encoding detect(std::string_view bytes) {
  if (bytes.size() < 2) return Encoding::Utf8;
  if (bytes.starts_with("\xff\xfe") || (bytes[0] && !bytes[1])) return Encoding::Utf16Little;
  if (bytes.starts_with("\xfe\xff") || (!bytes[0] && bytes[1])) return Encoding::Utf16Big;
  return Encoding::Utf8;
}

void append_utf8(std::string& text, char32_t code) {
  constexpr unsigned char kLeadBits[] = {0x00, 0xc0, 0xe0, 0xf0};
  const int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  text += static_cast<char>(kLeadBits[trailing] | code >> (6 * trailing));
  for (int i = trailing - 1; i >= 0; --i) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3f));
}

std::string from_utf16(std::string_view bytes, bool big_endian, std::string_view origin) {
  const auto unit = [&](size_t at) -> char32_t {
    if (at + 1 >= bytes.size()) {
      fail(ErrorKind::Argument, "{} ends inside a UTF-16 character; save it as UTF-8", origin);
    }
    return static_cast<unsigned char>(bytes[at + big_endian]) |
           static_cast<unsigned char>(bytes[at + !big_endian]) << 8;
  };
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >> 11 == 0xd800 >> 11) {
      at += 2;
      if (code >= 0xdc00 || unit(at) >> 10 != 0xdc00 >> 10) {
        fail(ErrorKind::Argument, "{} is not valid UTF-16; save it as UTF-8", origin);
      }
      code = 0x10000 + ((code & 0x3ff) << 10 | (unit(at) & 0x3ff));
    }
    append_utf8(text, code);
  }
  return text;
}

std::string with_unix_line_ends(std::string_view text) {
  if (text.find('\r') == std::string_view::npos) return std::string(text);
  std::string result;
  result.reserve(text.size());
  for (size_t at = 0; at < text.size(); ++at) {
    if (text.substr(at, 2) != "\r\n") result += text[at] == '\r' ? '\n' : text[at];
  }
  return result;
}

}  // namespace

std::string decode_text(std::string_view bytes, std::string_view origin) {
  const Encoding encoding = detect(bytes);
  std::string converted;
  if (encoding != Encoding::Utf8) {
    bytes = converted = from_utf16(bytes, encoding == Encoding::Utf16Big, origin);
  }
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  while (bytes.starts_with(kByteOrderMark)) bytes.remove_prefix(kByteOrderMark.size());
  if (bytes.find('\0') != std::string_view::npos) {
    fail(ErrorKind::Argument, "{} is not UTF-8 or UTF-16 text: it holds a zero byte", origin);
  }
  return with_unix_line_ends(bytes);
}

}  // namespace isobit
