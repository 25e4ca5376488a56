// Gathers tuning results from sweeps, shards and other machines into tables.

#include <algorithm>
#include <filesystem>
#include <map>

#include "cache/table.h"
#include "isobit/tuning.h"
#include "support/error.h"
#include "support/files.h"
#include "support/function_ref.h"

namespace isobit {
namespace {

namespace fs = std::filesystem;

// The file itself, or the tables in a folder or in a cache folder.
std::vector<std::string> table_files(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return {path};
  std::vector<std::string> files;
  for (const fs::path& folder : {path, path / "tables"}) {
    for (const fs::directory_entry& file : fs::directory_iterator(folder, ignored)) {
      if (file.path().extension() == ".jsonl") files.push_back(file.path());
    }
  }
  if (files.empty()) fail(ErrorKind::Argument, "{} holds no table (*.jsonl)", path.string());
  std::ranges::sort(files);
  return files;
}

std::vector<cache::TableEntry> missing_on_disk(const cache::Table& table) {
  std::map<std::string, cache::Table> by_sku;
  std::vector<cache::TableEntry> missing;
  for (const auto& [key, entry] : table.entries()) {
    const auto [stored, is_new] = by_sku.try_emplace(key.sku);
    try {
      std::string damage;
      if (is_new) stored->second = cache::Table::read(cache::user_table_path(key.sku), &damage);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): then it has none of them.
    }
    const cache::TableEntry* held = stored->second.find(key);
    if (!held || line_of(*held) != line_of(entry)) missing.push_back(entry);
  }
  return missing;
}

// The cache only warns when it can't store something, but here storing is the whole job.
void store_or_fail(const cache::Table& table) {
  const std::vector<cache::TableEntry> missing = missing_on_disk(table);
  if (cache::store_in_user_table(missing)) return;
  fail(ErrorKind::Environment,
       "the tables in the cache folder '{}' can't be written; free some space, set "
       "ISOBIT_CACHE_DIR, or name a file with --out",
       cache_folder());
}

void store_where_faster(const cache::Table& table) {
  cache::Table winners;
  cache::Table merged;
  for (const auto& [key, entry] : table.entries()) {
    if (!merged.find(key)) {
      merged = cache::user_entries(key);
      merged.merge(table.of_program(key));
    }
    winners.set(*merged.find(key));
  }
  store_or_fail(winners);
}

// Under the lock that the cache takes, since the file may be one of its own or several jobs'.
void update_file(const std::string& path, FunctionRef<void(cache::Table&)> change) {
  std::error_code ignored;
  std::optional<FileLock> lock;
  if (!fs::is_other(path, ignored)) lock.emplace(path + ".lock");
  const bool has_entries = fs::is_regular_file(path, ignored) && !fs::is_empty(path, ignored);
  cache::Table table = has_entries ? cache::Table::read(path) : cache::Table();
  change(table);
  write_file(path, table.text());
}

cache::Table table_of(std::span<const Result> results) {
  cache::Table table;
  for (const Result& result : results) {
    if (!result.table.empty()) table.merge(cache::Table::parse(result.table, result.name));
  }
  return table;
}

}  // namespace

std::string table_text(std::span<const Result> results) { return table_of(results).text(); }

void add_to_table(std::span<const Result> results, const std::string& path) {
  const cache::Table added = table_of(results);
  if (path.empty()) return store_or_fail(added);
  update_file(path, [&](cache::Table& table) {
    for (const auto& [key, entry] : added.entries()) table.set(entry);
  });
}

int64_t merge_tables(std::span<const std::string> paths, const std::string& out) {
  cache::Table table;
  for (const std::string& path : paths) {
    for (const std::string& file : table_files(path)) table.merge(cache::Table::read(file));
  }
  const auto buckets = std::ssize(table.entries());
  if (out.empty()) {
    store_where_faster(table);
  } else {
    update_file(out, [&](cache::Table& old) { old.merge(table); });
  }
  return buckets;
}

}  // namespace isobit
