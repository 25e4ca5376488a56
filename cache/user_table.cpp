// The tables in the cache folder, and this process's copies of them.
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <tuple>

#include "cache/archive.h"
#include "cache/folder.h"
#include "cache/table.h"
#include "isobit/system.h"
#include "support/error.h"
#include "support/files.h"
#include "support/log.h"
#include "support/per_process.h"

namespace isobit::cache {
namespace {

std::atomic<uint64_t> generation = 0;

// Differs whenever a file has been replaced or changed. All zeros if there is no file.
using Stamp = std::tuple<ino_t, off_t, time_t, long>;

Stamp stamp_of(const std::string& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return {};
  return {status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

struct Copy {
  Stamp stamp;
  std::shared_ptr<const Table> table;
  std::vector<TableEntry> unsaved;
};

struct Copies {
  std::mutex mutex;
  std::map<std::string, Copy> by_path;
};

// All that can be read of a file. Throws NewerFormat.
Table salvage(const std::string& path, std::string& damage) {
  if (stamp_of(path) == Stamp()) return {};
  try {
    return Table::read(path, &damage);
  } catch (const NewerFormat&) {
    throw;
  } catch (const Error& error) {
    damage = error.what();
    return {};
  }
}

Table read_or_warn(const std::string& path) {
  std::string damage;
  Table table;
  try {
    table = salvage(path, damage);
  } catch (const NewerFormat& error) {
    damage = error.what();
  }
  if (!damage.empty()) warn_once(path, damage);
  return table;
}

bool save(const std::string& path, const std::vector<TableEntry>& entries) {
  if (!open_part(kTables)) return false;
  try {
    const FileLock lock(path + ".lock");
    std::string damage;
    Table table = salvage(path, damage);
    for (const TableEntry& entry : entries) table.set(entry);
    if (!damage.empty()) {
      // It may be a slip in an edit by hand, which its author will want back.
      const std::string copy = path + ".damaged";
      write_file(copy, read_file(path, INT64_MAX));
      log(LogLevel::Warn, "{}; the old file is kept as {}", damage, copy);
    }
    write_file(path, table.text());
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

std::shared_ptr<const Table> user_table(std::string_view sku) {
  const std::string path = user_table_path(sku);
  Stamp stamp = cache_folder().empty() ? Stamp() : stamp_of(path);
  if (stamp != Stamp() && !open_part(kTables)) stamp = {};

  Copies& copies = per_process<Copies>();
  const std::lock_guard lock(copies.mutex);
  Copy& copy = copies.by_path[path];
  if (!copy.table || copy.stamp != stamp) {
    Table table = stamp == Stamp() ? Table() : read_or_warn(path);
    for (const TableEntry& entry : copy.unsaved) table.set(entry);
    copy.table = std::make_shared<const Table>(std::move(table));
    copy.stamp = stamp;
  }
  return copy.table;
}

void store_in_user_table(const std::vector<TableEntry>& entries) {
  std::map<std::string, std::vector<TableEntry>> by_path;
  for (const TableEntry& entry : entries) by_path[user_table_path(entry.key.sku)].push_back(entry);
  Copies& copies = per_process<Copies>();
  const std::lock_guard lock(copies.mutex);
  for (const auto& [path, added] : by_path) {
    Copy& copy = copies.by_path[path];
    copy.table = nullptr;
    copy.unsaved.insert(copy.unsaved.end(), added.begin(), added.end());
    if (save(path, copy.unsaved)) copy.unsaved.clear();
  }
  ++generation;
}

void reload_tables() {
  Copies& copies = per_process<Copies>();
  const std::lock_guard lock(copies.mutex);
  for (auto& [path, copy] : copies.by_path) copy.table = nullptr;
  ++generation;
}

uint64_t table_generation() { return generation.load(std::memory_order_acquire); }

}  // namespace isobit::cache
