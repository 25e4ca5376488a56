// Tuning tables, read past any damage. What is read must survive being written and read again.

#include "cache/table.h"
#include "support/files.h"
#include "tests/fuzz/harness.h"

namespace isobit::testing {

void fuzz(std::string_view input) {
  std::string damage;
  const auto table = cache::Table::parse(decode_text(input, "<input>"), "<input>", &damage);
  for (const auto& [key, entry] : table.entries()) {
    expect(table.find(key) == &entry, "an entry isn't under its key");
    table.neighbours(key);
  }
  cache::Table again;
  again.merge(cache::Table::parse(table.text(), "<written>", &damage));
  expect(again.entries() == table.entries(), "a written table reads otherwise");
}

}  // namespace isobit::testing
