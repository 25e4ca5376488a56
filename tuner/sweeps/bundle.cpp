#include "isobit/bundle.h"

#include <algorithm>
#include <map>
#include <set>

#include "cache/bundle.h"
#include "runtime/calls/kernel_state.h"
#include "runtime/loading/build_id.h"
#include "runtime/loading/code_store.h"
#include "support/error.h"
#include "support/files.h"
#include "support/fork_barrier.h"
#include "support/formats.h"
#include "support/ieee_arithmetic.h"
#include "support/text.h"
#include "support/thread_pool.h"
#include "tuner/cases/subject.h"

namespace isobit {
namespace {

constexpr size_t kMaxBucketsPerCase = 8192;
constexpr int kMaxOpenIndexTensors = 8;

using Sizes = std::vector<int64_t>;

bool is_sku(std::string_view target) { return target.find('-') != std::string_view::npos; }

// Every bucket that is no larger in any size.
std::vector<Sizes> buckets_up_to(const Sizes& dyn, std::string_view name) {
  std::vector<Sizes> buckets{{}};
  for (const int64_t largest : runtime::bucket_of(dyn)) {
    std::vector<Sizes> longer;
    for (const Sizes& prefix : buckets) {
      for (int64_t size = largest; size >= 1; size /= 2)
        longer.emplace_back(prefix).push_back(size);
    }
    if (longer.size() > kMaxBucketsPerCase) {
      fail(ErrorKind::Argument, "{} has more than {} buckets of dyn sizes; make some sizes static",
           name, kMaxBucketsPerCase);
    }
    buckets = std::move(longer);
  }
  return buckets;
}

// Every mix of i32 and i64 among the index tensors that the case leaves open.
std::vector<Case> with_each_index_width(const Case& item) {
  const Bindings given = tuner::bindings_of(item);
  std::vector<Case> all{item};
  for (const Parameter& parameter : item.kernel.signature().parameters) {
    if (parameter.type != "index" || given.dtypes.contains(parameter.name)) continue;
    const size_t wide = all.size();
    if (wide == size_t{1} << kMaxOpenIndexTensors) {
      fail(ErrorKind::Argument,
           "{} leaves the widths of more than {} index tensors open; set some, as in {}=i32",
           name_of(item), kMaxOpenIndexTensors, parameter.name);
    }
    for (size_t i = 0; i < wide; ++i) {
      Case narrow = all[i];
      narrow.bindings.dtypes.emplace(parameter.name, DType::I32);
      all.push_back(std::move(narrow));
    }
  }
  return all;
}

// An architecture also stands for each of its SKUs that the user has tuned.
std::set<std::string> with_tuned_skus(std::span<const std::string> targets) {
  std::set<std::string> all(targets.begin(), targets.end());
  for (const std::string& target : targets) {
    if (is_sku(target)) continue;
    const std::string prefix = fmt::format("{}-", find_target(target).name);
    for (const std::string& sku : cache::user_table_skus()) {
      if (sku.starts_with(prefix) && parse_integer(sku.substr(prefix.size()))) all.insert(sku);
    }
  }
  return all;
}

class Packer {
 public:
  // A bundle for an architecture files its schedules under that name, and so serves all its SKUs.
  void add(const Case& item, std::string_view target_name) {
    const Target target = runtime::parse_sku(target_name);
    const tuner::Subject subject = tuner::subject_of(item, target);
    const runtime::Specialization specialization =
        runtime::specialize_for_bundle(runtime::definition_of(item.kernel),
                                       subject.specialization.bindings, target, subject.views);
    std::map<std::string, codegen::Schedule> schedules;
    for (const Sizes& bucket : buckets_up_to(subject.dyn, subject.name)) {
      cache::TableEntry entry = runtime::table_entry(specialization, bucket);
      if (!is_sku(target_name)) entry.key.sku = target.name;
      const runtime::ScheduleChoice choice = item.kernel.state().choose(specialization, bucket);
      entry.schedule = codegen::to_string(choice.schedule);
      entry.microseconds = choice.microseconds;
      schedules.emplace(entry.schedule, choice.schedule);
      // Index widths and odd layouts share an entry, so this case may be given another's schedule.
      if (const cache::TableEntry* earlier = bundle_.table.find(entry.key)) {
        schedules.emplace(earlier->schedule, codegen::parse_schedule(earlier->schedule));
      } else {
        bundle_.table.set(std::move(entry));
      }
    }
    for (const auto& [text, schedule] : schedules) add_units(specialization.problem, schedule);
  }

  BundleSummary write(const std::string& path) {
    std::vector<std::pair<const Job*, cache::Binary*>> work;
    work.reserve(jobs_.size());
    for (const auto& [key, job] : jobs_) work.emplace_back(&job, &bundle_.binaries[key]);
    parallel_for(std::ssize(work), [&](int64_t i) {
      const auto& [unit, target] = *work[i].first;
      *work[i].second = runtime::to_binary(runtime::compile_offline(unit, target), unit, target);
    });
    const std::string bytes = bundle_.bytes();
    write_file(path, bytes);
    const auto& entries = bundle_.table.entries();
    const auto is_tuned = [](const auto& entry) { return entry.second.microseconds > 0; };
    return {std::ssize(entries), std::ranges::count_if(entries, is_tuned), std::ssize(jobs_),
            std::ssize(bytes)};
  }

 private:
  struct Job {
    codegen::Unit unit;
    Target target;
  };

  void add_units(const codegen::Problem& problem, const codegen::Schedule& schedule) {
    if (!codegen::is_legal(problem, schedule)) return;
    for (codegen::Step& step : codegen::lower(problem, schedule).steps) {
      const std::string key = runtime::bundle_key(step.unit);
      jobs_.emplace(key, Job{std::move(step.unit), problem.target});
    }
  }

  cache::Bundle bundle_{runtime::build_id()};
  std::map<std::string, Job> jobs_;
};

}  // namespace

BundleSummary write_bundle(const std::string& path, const Workload& workload,
                           std::span<const std::string> targets) {
  if (workload.empty() || targets.empty()) {
    fail(ErrorKind::Argument, "a bundle needs at least one kernel and one target");
  }
  refuse_to_overwrite_newer(path);
  const ForkBarrier barrier;
  const IeeeArithmetic ieee;
  Packer packer;
  for (const std::string& target : with_tuned_skus(targets)) {
    for (const Case& item : workload) {
      for (const Case& variant : with_each_index_width(item)) packer.add(variant, target);
    }
  }
  return packer.write(path);
}

}  // namespace isobit
