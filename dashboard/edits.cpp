#include "dashboard/edits.h"

#include <set>

namespace isobit::dashboard {
namespace {

// The names that only `run` has, by their part before the hash.
std::multimap<std::string_view, std::string_view> only_in(const Run& run, const Run& other) {
  std::set<std::string_view> names;
  for (const Result& result : run.results) names.insert(result.name);
  for (const Result& result : other.results) names.erase(result.name);
  std::multimap<std::string_view, std::string_view> by_stem;
  for (const std::string_view name : names) by_stem.emplace(name.substr(0, name.rfind("/@")), name);
  return by_stem;
}

}  // namespace

std::map<std::string_view, std::string_view> edits_between(const Run& before, const Run& after) {
  const auto removed = only_in(before, after);
  const auto added = only_in(after, before);
  std::map<std::string_view, std::string_view> edits;
  for (const auto& [stem, name] : added) {
    if (added.count(stem) == 1 && removed.count(stem) == 1)
      edits[name] = removed.find(stem)->second;
  }
  return edits;
}

}  // namespace isobit::dashboard
