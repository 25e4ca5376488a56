#include "listing.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace isobit::cli {
namespace {

std::string text_of(const Listing::Cell& cell) {
  if (const auto* number = std::get_if<int64_t>(&cell)) return std::to_string(*number);
  if (const auto* flag = std::get_if<bool>(&cell)) return *flag ? "yes" : "no";
  return std::get<std::string>(cell);
}

void print_text(const Listing& listing) {
  std::vector<std::vector<std::string>> lines{listing.columns};
  for (const auto& row : listing.rows) {
    std::ranges::transform(row, std::back_inserter(lines.emplace_back()), text_of);
  }
  std::vector<size_t> widths(listing.columns.size());
  for (const auto& line : lines) {
    for (size_t i = 0; i < line.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  for (const auto& line : lines) {
    std::string text;
    for (size_t i = 0; i < line.size(); ++i) text += fmt::format("{:{}}  ", line[i], widths[i]);
    fmt::print("{}\n", text.substr(0, text.find_last_not_of(' ') + 1));
  }
}

void print_json(const std::vector<Listing>& listings) {
  using Json = nlohmann::ordered_json;
  Json document{{"version", 1}};
  for (const Listing& listing : listings) {
    Json& rows = document[listing.name] = Json::array();
    for (const auto& row : listing.rows) {
      Json& object = rows.emplace_back();
      for (size_t i = 0; i < row.size(); ++i) {
        std::visit([&](const auto& value) { object[listing.columns[i]] = value; }, row[i]);
      }
    }
  }
  fmt::print("{}\n", document.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

void print(const std::vector<Listing>& listings, bool as_json) {
  if (as_json) return print_json(listings);
  for (const Listing& listing : listings) {
    if (&listing != &listings.front()) fmt::print("\n");
    print_text(listing);
  }
}

}  // namespace isobit::cli
