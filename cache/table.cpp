#include "cache/table.h"

#include <algorithm>
#include <tuple>

#include "support/error.h"
#include "support/files.h"
#include "support/formats.h"
#include "support/json.h"
#include "support/text.h"

namespace isobit::cache {
namespace {

using Json = nlohmann::json;

int64_t integer_of(const Json& value) {
  const auto integer = json_integer(value);
  if (!integer) fail(ErrorKind::Argument, "{} is not a whole number", json_excerpt(value));
  return *integer;
}

template <typename T>
void read_key(const Json& line, const char* key, T& value, bool is_required = true) {
  if (!line.contains(key)) {
    if (is_required) fail(ErrorKind::Argument, "it has no \"{}\"", key);
    return;
  }
  try {
    line.at(key).get_to(value);
  } catch (const Json::exception&) {
    fail(ErrorKind::Argument, "\"{}\" can't be {}", key, json_excerpt(line.at(key)));
  }
}

TableEntry entry_of(const Json& line) {
  TableEntry entry;
  read_key(line, "sku", entry.key.sku);
  read_key(line, "program", entry.key.program);
  read_key(line, "aligned", entry.key.aligned);
  Json::array_t bucket;
  read_key(line, "bucket", bucket);
  for (const Json& size : bucket) entry.key.bucket.push_back(integer_of(size));
  read_key(line, "schedule", entry.schedule);
  const auto read_if_present = [&](const char* key, auto& value) {
    read_key(line, key, value, /*is_required=*/false);
  };
  read_if_present("kernel", entry.kernel);
  read_if_present("bindings", entry.bindings);
  read_if_present("microseconds", entry.microseconds);
  read_if_present("default_microseconds", entry.default_microseconds);
  read_if_present("floor_microseconds", entry.floor_microseconds);
  read_if_present("candidates", entry.candidates);
  entry.bits_compared = integer_of(line.value("bits_compared", Json(0)));
  return entry;
}

// What is wrong with a line, in a reader's words rather than the library's.
std::string_view reason(const Json::exception& error) {
  const std::string_view text = error.what();
  return text.substr(text.find("] ") + 2);
}

bool is_header(const Json& line, std::string_view origin) {
  if (!line.contains("format") || line.at("format") != tag_of(kTableFormat)) return false;
  refuse_if_newer(kTableFormat, integer_of(line.at("version")), origin);
  return true;
}

bool is_near(int64_t size, int64_t other) { return size / 2 <= other && other / 2 <= size; }

}  // namespace

std::string line_of(const TableEntry& entry) {
  auto line = nlohmann::ordered_json::object();
  line["kernel"] = entry.kernel;
  line["bindings"] = entry.bindings;
  line["sku"] = entry.key.sku;
  line["bucket"] = entry.key.bucket;
  line["aligned"] = entry.key.aligned;
  line["schedule"] = entry.schedule;
  line["microseconds"] = entry.microseconds;
  line["default_microseconds"] = entry.default_microseconds;
  line["floor_microseconds"] = entry.floor_microseconds;
  line["bits_compared"] = entry.bits_compared;
  line["program"] = entry.key.program;
  if (!entry.candidates.empty()) line["candidates"] = entry.candidates;
  return line.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Table Table::parse(std::string_view text, std::string_view origin, std::string* damage) {
  const auto report = [&](const std::string& problem) {
    if (!damage) throw Error(ErrorKind::Argument, problem);
    if (damage->empty()) *damage = problem;
  };
  Table table;
  bool has_header = false;
  int number = 0;
  const auto report_line = [&](std::string_view why) {
    if (has_header) report(fmt::format("{}:{} is damaged: {}", origin, number, why));
  };
  for (const std::string_view line : split(text, '\n')) {
    ++number;
    if (is_blank_or_comment(line)) continue;
    try {
      const Json object = parse_json(line, "the line");
      // A header may come again, so that tables can be joined end to end.
      if (is_header(object, origin)) {
        has_header = true;
      } else if (has_header) {
        table.set(entry_of(object));
      }
    } catch (const NewerFormat&) {
      throw;
    } catch (const Error& error) {
      report_line(error.what());
    } catch (const Json::exception& error) {
      report_line(reason(error));
    }
    if (!has_header) break;
  }
  if (!has_header) {
    report(fmt::format("{} is not a tuning table: its first line must name the format {}", origin,
                       tag_of(kTableFormat)));
  }
  return table;
}

Table Table::read(const std::string& path, std::string* damage) {
  return parse(read_text_file(path, kMaxTableBytes), path, damage);
}

std::string Table::text() const {
  std::string text = fmt::format("{{\"format\":\"{}\",\"version\":{}}}\n", tag_of(kTableFormat),
                                 kTableFormat.version);
  for (const auto& [key, entry] : entries_) text.append(line_of(entry)).append("\n");
  return text;
}

const TableEntry* Table::find(const TableKey& key) const {
  const auto found = entries_.find(key);
  return found == entries_.end() ? nullptr : &found->second;
}

std::vector<const TableEntry*> Table::neighbours(const TableKey& key) const {
  std::vector<const TableEntry*> near;
  for (auto it = entries_.lower_bound({key.sku, key.program, key.aligned}); it != entries_.end();
       ++it) {
    const TableKey& other = it->first;
    if (other.sku != key.sku || other.program != key.program || other.aligned != key.aligned) break;
    if (std::ranges::equal(other.bucket, key.bucket, is_near)) near.push_back(&it->second);
  }
  // Of two that are as near, the larger bucket's schedule has room for all of this one's sizes.
  const auto distance = [&](const TableEntry* entry) {
    std::pair<int, int> differing_and_smaller;
    for (size_t i = 0; i < key.bucket.size(); ++i) {
      differing_and_smaller.first += entry->key.bucket[i] != key.bucket[i];
      differing_and_smaller.second += entry->key.bucket[i] < key.bucket[i];
    }
    return differing_and_smaller;
  };
  std::ranges::stable_sort(near, {}, distance);
  return near;
}

Table Table::of_program(const TableKey& key) const {
  Table part;
  for (auto it = entries_.lower_bound({key.sku, key.program, false});
       it != entries_.end() && it->first.sku == key.sku && it->first.program == key.program; ++it) {
    part.entries_.insert(*it);
  }
  return part;
}

void Table::set(TableEntry entry) {
  const TableKey key = entry.key;
  entries_.insert_or_assign(key, std::move(entry));
}

void Table::merge(const Table& other) {
  const auto rank = [](const TableEntry& entry) {
    return std::tuple(entry.microseconds, line_of(entry));
  };
  for (const auto& [key, entry] : other.entries_) {
    const TableEntry* held = find(key);
    if (!held || rank(entry) < rank(*held)) set(entry);
  }
}

}  // namespace isobit::cache
