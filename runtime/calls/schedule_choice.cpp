#include "runtime/calls/schedule_choice.h"

#include <algorithm>
#include <bit>

#include "cache/bundle.h"
#include "runtime/devices/device.h"
#include "runtime/loading/code_store.h"
#include "support/error.h"
#include "support/log.h"
#include "support/text.h"

namespace isobit::embedded {
const std::map<std::string_view, std::string_view>& shipped_tables();
}

namespace isobit::runtime {
namespace {

constexpr int64_t kLargestBucket = int64_t{1} << 62;

struct Source {
  std::string_view origin;
  const cache::Table* table;
  cache::TableKey key;
};

bool is_aligned(const Specialization& specialization) {
  const language::Program& program = specialization.program;
  for (int i = 0; i < std::ssize(program.tensors); ++i) {
    if (!is_as_good(specialization.problem.layouts[i], codegen::compact_layout(program, i))) {
      return false;
    }
  }
  return true;
}

// Empty, and so legal for nothing, if there is no entry or its text is no schedule.
codegen::Schedule schedule_of(const cache::TableEntry* entry) {
  try {
    return entry ? codegen::parse_schedule(entry->schedule) : codegen::Schedule{};
  } catch (const Error& error) {
    log(LogLevel::Info, "{}", error.what());
    return {};
  }
}

bool is_usable(const codegen::Problem& problem, const codegen::Schedule& schedule) {
  if (schedule.empty()) return false;
  if (codegen::is_legal(problem, schedule)) return true;
  log(LogLevel::Info, "{}: a table's '{}' isn't legal for this call", problem.plan.program.name,
      codegen::to_string(schedule));
  return false;
}

// A neighbour's winner may be poor here, unless the tuner would have tried it here too.
bool is_worth_trying(const codegen::Problem& problem, const codegen::Schedule& schedule,
                     std::span<const int64_t> dyn) {
  for (int stage = 0; stage < std::ssize(schedule); ++stage) {
    const auto candidates = codegen::stage_schedules(problem, stage, dyn);
    if (std::ranges::find(candidates, schedule[stage]) == candidates.end()) return false;
  }
  return true;
}

// An earlier release may have cut the kernel into other stages. If it had the same number of
// products, those keep their schedules, and the stages between them get the default.
std::optional<codegen::Schedule> carried_over(const codegen::Problem& problem,
                                              codegen::Schedule products,
                                              std::span<const int64_t> dyn) {
  const std::vector<codegen::Stage>& stages = problem.plan.stages;
  if (products.size() == stages.size()) return std::nullopt;
  std::erase_if(products, [](const auto& each) { return each.route == "map"; });
  if (products.empty() || std::ssize(products) != std::ranges::count(stages, codegen::Stage::Dot,
                                                                     &codegen::Stage::kind)) {
    return std::nullopt;
  }
  codegen::Schedule schedule = codegen::default_schedule(problem, dyn);
  for (size_t stage = 0, next = 0; stage < stages.size(); ++stage) {
    if (stages[stage].kind == codegen::Stage::Dot) schedule[stage] = products[next++];
  }
  return codegen::is_legal(problem, schedule) ? std::optional(schedule) : std::nullopt;
}

// Of the tables built in from tuner/tables/, only the lines that name this program are parsed, so
// that their size hardly slows a process's first call.
cache::Table shipped_entries(std::string_view program) {
  cache::Table table;
  for (const auto& [path, text] : embedded::shipped_tables()) {
    const std::vector<std::string_view> lines = split(text, '\n');
    std::string wanted(lines.front());
    for (const std::string_view line : lines) {
      if (line.find(program) != std::string_view::npos) wanted.append("\n").append(line);
    }
    table.merge(cache::Table::parse(wanted, path));
  }
  return table;
}

std::vector<Source> sources_for(const cache::TableKey& key, const Target& target,
                                const cache::Table& user, const cache::Table& shipped) {
  std::vector<Source> sources{{"tuned", &user, key}};
  if (const cache::Bundle* bundle = cache::active_bundle()) {
    // A bundle made for an architecture serves all its SKUs.
    cache::TableKey any_sku = key;
    any_sku.sku = target.name;
    // With compiling forbidden, only the bundle's schedules are sure to have code.
    sources.insert(is_compiling_forbidden() ? sources.begin() : sources.end(),
                   {{"bundle", &bundle->table, key}, {"bundle", &bundle->table, any_sku}});
  }
  sources.push_back({"shipped", &shipped, key});
  return sources;
}

}  // namespace

std::vector<int64_t> bucket_of(std::span<const int64_t> dyn) {
  std::vector<int64_t> bucket;
  for (const int64_t size : dyn) {
    bucket.push_back(std::bit_ceil<uint64_t>(std::clamp<int64_t>(size, 1, kLargestBucket)));
  }
  return bucket;
}

cache::TableEntry table_entry(const Specialization& specialization, std::span<const int64_t> dyn) {
  Bindings bindings = specialization.bindings;
  for (size_t i = 0; i < dyn.size(); ++i) {
    bindings.sizes[specialization.program.dyn_sizes[i]] = dyn[i];
  }
  return {.key = {sku_of(specialization.problem.target), specialization.fingerprint,
                  is_aligned(specialization), bucket_of(dyn)},
          .kernel = specialization.program.name,
          .bindings = to_string(bindings)};
}

ScheduleChoice choose_schedule(const Specialization& specialization, std::span<const int64_t> dyn) {
  const codegen::Problem& problem = specialization.problem;
  const cache::TableKey key = table_entry(specialization, dyn).key;
  const cache::Table user = cache::user_entries(key);
  const cache::Table shipped = shipped_entries(key.program);
  const std::vector<Source> sources = sources_for(key, problem.target, user, shipped);
  for (const Source& source : sources) {
    const cache::TableEntry* entry = source.table->find(source.key);
    codegen::Schedule stored = schedule_of(entry);
    if (is_usable(problem, stored)) {
      // A bundle also records the schedules of buckets that nobody has tuned.
      const bool exact = source.origin != "bundle" || entry->microseconds > 0;
      return {std::move(stored), source.origin, exact, entry->microseconds};
    }
    if (auto schedule = carried_over(problem, std::move(stored), key.bucket)) {
      return {std::move(*schedule), source.origin};
    }
  }
  for (const Source& source : sources) {
    for (const cache::TableEntry* entry : source.table->neighbours(source.key)) {
      codegen::Schedule schedule = schedule_of(entry);
      if (is_usable(problem, schedule) && is_worth_trying(problem, schedule, key.bucket)) {
        return {std::move(schedule), source.origin};
      }
    }
  }
  return {codegen::default_schedule(problem, key.bucket), "default"};
}

}  // namespace isobit::runtime
