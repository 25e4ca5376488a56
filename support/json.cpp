#include "support/json.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "support/error.h"
#include "support/ieee_arithmetic.h"
#include "support/text.h"

namespace isobit {
namespace {

using nlohmann::json;

constexpr size_t kMaxDepth = 64;

// The end of the string or comment that starts at `at`, or else at + 1.
size_t token_end(std::string_view text, size_t at) {
  if (text[at] != '"' && text[at] != '/') return at + 1;
  const std::string_view rest = text.substr(at);
  if (rest.starts_with("//")) return std::min(text.find('\n', at), text.size());
  if (rest.starts_with("/*")) return std::min(text.find("*/", at + 2), text.size() - 2) + 2;
  if (text[at] != '"') return at + 1;
  for (++at; at < text.size() && text[at] != '"'; ++at) {
    if (text[at] == '\\') ++at;
  }
  return at + 1;
}

// Blanks trailing commas, and turns the numbers that JSON lacks into null. Lines stay where they
// are.
std::string standard_form(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  size_t comma = std::string::npos;
  size_t copied = 0;
  const auto replace = [&](size_t at, size_t length, std::string_view with) {
    result.append(text.substr(copied, at - copied)).append(with);
    copied = at + length;
  };
  for (size_t at = 0; at < text.size(); at = token_end(text, at)) {
    const char c = text[at];
    if (c <= ' ' || c == '/') continue;
    if ((c == ']' || c == '}') && comma != std::string::npos) replace(comma, 1, " ");
    comma = c == ',' ? at : std::string::npos;
    if (at < copied || (c != 'N' && c != 'I' && c != '-')) continue;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (text.substr(at).starts_with(word)) replace(at, word.size(), "null");
    }
  }
  result.append(text.substr(copied));
  return result;
}

// Builds the document from the parser's events, which the library's own builder does without a
// limit on depth, and keeping the last of two values in silence.
class Builder : public json::json_sax_t {
 public:
  Builder(std::string_view origin, std::string_view list, const JsonSink& sink)
      : origin_(origin), list_(list), sink_(sink) {}

  json take() { return std::move(document_); }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(json::binary_t& /*value*/) override { ISOBIT_UNREACHABLE(); }
  bool start_object(size_t /*size*/) override { return open(json::object()); }
  bool start_array(size_t /*size*/) override { return open(json::array()); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& name) override {
    open_.back().key = std::move(name);
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const json::exception& error) override {
    const std::string_view what = error.what();
    fail(ErrorKind::Argument, "{} is not JSON: {:.300}", origin_, what.substr(what.find("] ") + 2));
  }

 private:
  struct Container {
    json value;
    std::string key;
  };

  bool open(json value) {
    if (open_.size() == kMaxDepth) {
      fail(ErrorKind::Argument, "{} nests deeper than the limit of {}", origin_, kMaxDepth);
    }
    open_.push_back({std::move(value)});
    return true;
  }

  bool close() {
    json value = std::move(open_.back().value);
    open_.pop_back();
    return add(std::move(value));
  }

  bool add(json value) {
    if (open_.empty()) {
      document_ = std::move(value);
      return true;
    }
    auto& [parent, key] = open_.back();
    if (parent.is_array() && sink_ && open_.size() == 2 && open_[0].key == list_) {
      sink_(value);
    } else if (parent.is_array()) {
      parent.push_back(std::move(value));
    } else if (const auto [earlier, is_new] = parent.emplace(key, nullptr); is_new) {
      *earlier = std::move(value);
    } else if (*earlier != value) {
      fail(ErrorKind::Argument, "{} gives \"{}\" twice, as {} and as {}; keep one", origin_, key,
           json_excerpt(*earlier), json_excerpt(value));
    }
    return true;
  }

  std::string_view origin_;
  std::string_view list_;
  const JsonSink& sink_;
  json document_;
  std::vector<Container> open_;
};

}  // namespace

json parse_json(std::string_view text, std::string_view origin) {
  return parse_json(text, origin, "", nullptr);
}

json parse_json(std::string_view text, std::string_view origin, std::string_view key,
                const JsonSink& sink) {
  const IeeeArithmetic ieee;
  Builder builder(origin, key, sink);
  json::sax_parse(standard_form(text), &builder, json::input_format_t::json, /*strict=*/true,
                  /*ignore_comments=*/true);
  return builder.take();
}

std::string_view first_content_line(std::string_view text) {
  const std::vector<std::string_view> lines = split(text, '\n');
  const auto first = std::ranges::find_if_not(lines, is_blank_or_comment);
  return first == lines.end() ? std::string_view() : *first;
}

bool is_cut_short(std::string_view line) {
  int64_t depth = 0;
  for (size_t at = 0; at < line.size(); at = token_end(line, at)) {
    depth += static_cast<int>(line[at] == '{') - static_cast<int>(line[at] == '}');
    if (depth <= 0) return false;
  }
  return depth > 0;
}

std::optional<int64_t> json_integer(const json& value) {
  if (value.is_string()) return parse_integer(trim(value.get_ref<const std::string&>()));
  if (value.is_number_integer()) return parse_integer(value.dump());
  if (!value.is_number_float()) return std::nullopt;
  const double number = value.get<double>();
  if (number != std::floor(number) || std::abs(number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(number);
}

std::string json_text(const json& value, int indent) {
  return value.dump(indent, ' ', false, json::error_handler_t::replace);
}

std::string json_excerpt(const json& value) {
  constexpr size_t kLength = 60;
  const std::string text = value.dump(-1, ' ', true, json::error_handler_t::replace);
  return text.size() <= kLength ? text : text.substr(0, kLength) + "...";
}

}  // namespace isobit
