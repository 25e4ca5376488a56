// Rows of named values, printed as aligned columns or as JSON.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace isobit::cli {

struct Listing {
  using Cell = std::variant<std::string, int64_t, bool>;

  std::string name;  // Its key in JSON.
  std::vector<std::string> columns;
  std::vector<std::vector<Cell>> rows;
};

// As text, one table after another. As JSON, {"version": 1, NAME: [{COLUMN: CELL, ...}, ...], ...}.
void print(const std::vector<Listing>& listings, bool as_json);

}  // namespace isobit::cli
