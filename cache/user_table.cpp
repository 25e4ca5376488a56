// The tables in the cache folder, and the entries that this process couldn't store there.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "cache/folder.h"
#include "cache/table_file.h"
#include "isobit/system.h"
#include "support/error.h"
#include "support/per_process.h"

namespace isobit::cache {
namespace {

std::atomic<uint64_t> generation = 0;

struct UserTable {
  explicit UserTable(const std::string& path) : file(path) {}

  TableFile file;
  Table unsaved;
};

struct UserTables {
  UserTable& at(const std::string& path) { return by_path.try_emplace(path, path).first->second; }

  std::mutex mutex;
  std::map<std::string, UserTable> by_path;
};

bool save(UserTable& table) {
  if (!open_part(kTables)) return false;
  std::vector<TableEntry> entries;
  for (const auto& [key, entry] : table.unsaved.entries()) entries.push_back(entry);
  try {
    table.file.add(entries);
    table.unsaved = {};
    return true;
  } catch (const Error& error) {
    warn_of_cache(error.what());
    return false;
  }
}

}  // namespace

std::string user_table_path(std::string_view sku) {
  // A SKU may come from a file, and must not lead out of the folder.
  std::string name(sku);
  std::ranges::replace_if(name, [](char c) { return c == '/' || c < ' '; }, '_');
  return fmt::format("{}/{}/{}{}", cache_folder(), kTables, name, kTableSuffix);
}

Table user_entries(const TableKey& key) {
  const std::string path = user_table_path(key.sku);
  const bool has_file =
      !cache_folder().empty() && ::access(path.c_str(), F_OK) == 0 && open_part(kTables);
  UserTables& tables = per_process<UserTables>();
  const std::lock_guard lock(tables.mutex);
  UserTable& table = tables.at(path);
  Table entries = has_file ? table.file.table().of_program(key) : Table();
  const Table unsaved = table.unsaved.of_program(key);
  for (const auto& [other, entry] : unsaved.entries()) entries.set(entry);
  return entries;
}

bool store_in_user_table(const std::vector<TableEntry>& entries) {
  std::map<std::string, std::vector<TableEntry>> by_path;
  for (const TableEntry& entry : entries) by_path[user_table_path(entry.key.sku)].push_back(entry);
  UserTables& tables = per_process<UserTables>();
  const std::lock_guard lock(tables.mutex);
  bool is_saved = true;
  for (const auto& [path, added] : by_path) {
    UserTable& table = tables.at(path);
    for (const TableEntry& entry : added) table.unsaved.set(entry);
    if (!save(table)) is_saved = false;
  }
  reload_tables();
  return is_saved;
}

void reload_tables() { ++generation; }

uint64_t table_generation() { return generation.load(std::memory_order_acquire); }

}  // namespace isobit::cache
