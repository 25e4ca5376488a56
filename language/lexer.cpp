#include "language/lexer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <limits>

#include "language/limits.h"
#include "support/error.h"
#include "support/text.h"

namespace isobit::language {
namespace {

constexpr auto kKeywords = std::to_array<std::string_view>(
    {"and", "dyn", "else", "false", "fn", "if", "inout", "kernel", "let", "not", "or", "requires",
     "return", "then", "true", "where"});

// Longer symbols come first.
constexpr auto kSymbols = std::to_array<std::string_view>(
    {"->", "<<", ">>", "<=", ">=", "==", "!=", "<", ">", "=", "+", "-", "*", "/",
     "%",  "&",  "|",  "^",  "~",  "(",  ")",  "[", "]", "{", "}", ",", ":", ";"});

// Other languages' symbols, and what to write instead.
constexpr std::pair<std::string_view, std::string_view> kForeignSymbols[] = {
    {"//", "`/` rounds integers down, and `#` starts a comment"},
    {"**", "multiply it out, as in x * x"},
    {"&&", "write `and`"},
    {"||", "write `or`"},
    {"+=", "write y[i] = y[i] + ..., or a reduction such as sum(k: ...)"},
    {"?", "write `if c then a else b`"}};

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_word(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
}

class Lexer {
 public:
  explicit Lexer(const Source& source) : source_(source), rest_(source.text) {}

  Token next() {
    skip_space();
    if (rest_.empty()) return {Token::End, {}, {end_of_last_, 0}};
    if (is_digit(at(0)) || (at(0) == '.' && is_digit(at(1)))) return number();
    return is_word(at(0)) ? word() : symbol();
  }

 private:
  char at(size_t ahead) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }

  Token take(Token::Kind kind, size_t length) {
    const auto offset = static_cast<uint32_t>(source_.text.size() - rest_.size());
    const Token token{kind, rest_.substr(0, length), {offset, static_cast<uint32_t>(length)}};
    rest_.remove_prefix(length);
    end_of_last_ = offset + token.span.length;
    return token;
  }

  void skip_space() {
    while (true) {
      rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n\f"), rest_.size()));
      if (at(0) != '#') return;
      rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
    }
  }

  Token word() {
    Token token = take(Token::Name, std::ranges::find_if_not(rest_, is_word) - rest_.begin());
    if (token.text.size() > kMaxNameLength) {
      fail_at(source_, token.span, fmt::format("a name may have {} characters", kMaxNameLength),
              "shorten it");
    }
    if (std::ranges::count(kKeywords, token.text) != 0) token.kind = Token::Keyword;
    if (token.text == "inf") {
      token.kind = Token::Float;
      token.value = std::bit_cast<uint32_t>(std::numeric_limits<float>::infinity());
    }
    return token;
  }

  Token number() {
    const bool hex = rest_.starts_with("0x") || rest_.starts_with("0X");
    const auto signs_exponent = [&](size_t i) {
      return !hex && (at(i) == '-' || at(i) == '+') && (at(i - 1) == 'e' || at(i - 1) == 'E');
    };
    size_t length = 1;
    while (is_word(at(length)) || at(length) == '.' || signs_exponent(length)) ++length;
    const bool real = !hex && rest_.substr(0, length).find_first_of(".eE") != std::string::npos;
    Token token = take(real ? Token::Float : Token::Integer, length);

    const char* first = token.text.data() + (hex ? 2 : 0);
    const char* last = token.text.data() + length;
    float number = 0;
    const auto [end, error] = real ? std::from_chars(first, last, number)
                                   : std::from_chars(first, last, token.value, hex ? 16 : 10);
    if (real) token.value = std::bit_cast<uint32_t>(number);
    if (error == std::errc::result_out_of_range) {
      fail_at(source_, token.span, "this number is out of range",
              real ? "a float must fit f32; write `inf` or 0.0" : "an integer must be below 2^63");
    }
    if (error != std::errc() || end != last) {
      fail_at(source_, token.span, "this is not a number",
              "write it like 12, 0xff, 1.5 or 1e-6, with no suffix; a product needs `*`");
    }
    return token;
  }

  Token symbol() {
    for (const auto& [text, remedy] : kForeignSymbols) {
      if (!rest_.starts_with(text)) continue;
      fail_at(source_, take(Token::Symbol, text.size()).span,
              fmt::format("the language has no `{}`", text), remedy);
    }
    for (const std::string_view text : kSymbols) {
      if (rest_.starts_with(text)) return take(Token::Symbol, text.size());
    }
    const char c = at(0);
    const Span span = take(Token::Symbol, 1).span;
    if (c > ' ' && c <= '~') {
      fail_at(source_, span, fmt::format("the language has no `{}`", c),
              c == '!' ? "write `not`" : "remove it");
    }
    fail_at(source_, span, fmt::format("unexpected byte {:#04x}", static_cast<unsigned char>(c)),
            "outside comments, a kernel is plain ASCII; retype this character");
  }

  const Source& source_;
  std::string_view rest_;
  uint32_t end_of_last_ = 0;
};

}  // namespace

std::vector<Token> tokenize(const Source& source) {
  Lexer lexer(source);
  std::vector<Token> tokens{lexer.next()};
  while (tokens.back().kind != Token::End) tokens.push_back(lexer.next());
  return tokens;
}

std::string text_of(const Source& source, Span span) {
  std::string text;
  for (auto line : split(std::string_view(source.text).substr(span.offset, span.length), '\n')) {
    line = trim(line.substr(0, line.find('#')));
    if (line.empty()) continue;
    if (!text.empty() && text.back() != '(' && line.front() != ')') text += ' ';
    text += line;
  }
  return text;
}

std::string comment_above(const Source& source, Span span) {
  std::string_view before = std::string_view(source.text).substr(0, span.offset);
  std::vector<std::string_view> lines;
  for (size_t end = before.rfind('\n'); end != std::string_view::npos;) {
    before = before.substr(0, end);
    end = before.rfind('\n');
    const std::string_view line = trim(before.substr(end + 1));
    if (!line.starts_with('#')) break;
    lines.push_back(trim(line.substr(1)));
  }
  std::string text;
  for (auto line = lines.rbegin(); line != lines.rend(); ++line) {
    text.append(text.empty() || line->empty() ? "" : " ").append(*line);
  }
  return text;
}

}  // namespace isobit::language
