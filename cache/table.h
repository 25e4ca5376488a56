// Tuning tables: the best schedule found for each kernel, SKU and bucket of dyn sizes. A table's
// file is JSON Lines: a line with the format's version, then a line for each entry. Of two with
// one key the later counts, and one that starts with `#` doesn't.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace isobit::cache {

// runtime::table_entry() makes these, for the tuner and the runtime alike.
struct TableKey {
  std::string sku;
  std::string program;  // A hash of the checked program, with its types and static sizes.
  bool aligned = true;  // Every argument is laid out as well as a compact, aligned tensor.
  std::vector<int64_t> bucket;

  friend auto operator<=>(const TableKey&, const TableKey&) = default;
};

struct TableEntry {
  TableKey key;
  std::string kernel;    // For readers only, as is the next.
  std::string bindings;  // With the dyn sizes that were measured.
  std::string schedule;
  double microseconds = 0;
  double default_microseconds = 0;
  double floor_microseconds = 0;  // The hardware's limit.
  int64_t bits_compared = 0;
  // The other candidates' schedules and times, for reports. It may be empty.
  std::map<std::string, double> candidates;

  friend bool operator==(const TableEntry&, const TableEntry&) = default;
};

// The entry's line in a file, with no line feed.
std::string line_of(const TableEntry& entry);

inline constexpr std::string_view kTableSuffix = ".jsonl";
inline constexpr int64_t kMaxTableBytes = 256 << 20;

class Table {
 public:
  // Throws ErrorKind::Argument, naming `origin` and the line, if it is damaged or too new. Given
  // `damage`, it passes over damaged lines instead, and describes the first of them there.
  static Table parse(std::string_view text, std::string_view origin, std::string* damage = nullptr);
  static Table read(const std::string& path, std::string* damage = nullptr);
  // In key order.
  std::string text() const;

  const std::map<TableKey, TableEntry>& entries() const { return entries_; }
  const TableEntry* find(const TableKey& key) const;
  // The entries whose buckets are within a factor of two of the key's in every size, nearest first.
  std::vector<const TableEntry*> neighbours(const TableKey& key) const;

  // The entries with the key's SKU and program.
  Table of_program(const TableKey& key) const;

  // Adds the entry, or replaces the one with its key.
  void set(TableEntry entry);
  // Keeps the faster of two entries with one key. The order of merges doesn't change the result.
  void merge(const Table& other);

 private:
  std::map<TableKey, TableEntry> entries_;
};

// The user's table for a SKU is tables/SKU.jsonl in the cache folder.
std::string user_table_path(std::string_view sku);

// The SKUs that have such a file.
std::vector<std::string> user_table_skus();

// What that file holds now for the key's SKU and program. A damaged line, or a file that can't be
// used, costs only a warning.
Table user_entries(const TableKey& key);

// Sets each entry in its SKU's table on disk. Processes may do so at once, or be killed, and lose
// nothing. If the disk refuses, it warns once and returns false, and this process alone keeps them.
bool store_in_user_table(const std::vector<TableEntry>& entries);

// Makes this process's kernels look at the tables again, after another process has changed them.
// store_in_user_table() does it itself.
void reload_tables();
// It changes with each reload_tables().
uint64_t table_generation();

}  // namespace isobit::cache
