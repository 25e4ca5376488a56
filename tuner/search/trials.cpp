#include "tuner/search/trials.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "support/error.h"
#include "support/log.h"
#include "support/thread_pool.h"
#include "tuner/checking/unit_probe.h"

namespace isobit::tuner {
namespace {

// What the reference may spend on each core: about as long as a compilation takes.
constexpr double kEvaluationsPerThread = 5e8;
// A first replay also uploads the graph, which a replay this long hardly notices.
constexpr double kLongReplayMicroseconds = 4000;

}  // namespace

Trials::Trials(Workbench& workbench, const Subject& subject, Task task, const Monitor& monitor,
               std::span<const codegen::Schedule> schedules)
    : workbench_(workbench), subject_(subject), monitor_(monitor) {
  const auto note = [&, start = std::chrono::steady_clock::now()](std::string_view what) {
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    log(LogLevel::Info, "{}: {} after {:.2f} s", subject.name, what, elapsed.count());
  };
  compile(schedules, [&] {
    prepare_check(task == Task::Check ? Mix::Odd : Mix::Ordinary);
    note("inputs made and reference run");
  });
  note("schedules compiled");
}

// Two NaNs agree however they came about, so a reference that is mostly NaN proves little.
void Trials::prepare_check(Mix mix) {
  constexpr double kMost = 0.5;
  const auto prepare = [&](Mix values) {
    checker_.reset();
    fixture_.emplace(workbench_.device, subject_, values, workbench_.stock);
    checker_.emplace(*fixture_, workbench_.instruments, kEvaluationsPerThread * thread_count());
    return checker_->spoilage();
  };
  Checker::Spoilage spoilage = prepare(mix);
  if (spoilage.worst > kMost && !subject_.has_callers_inputs) {
    const Checker::Spoilage positive = prepare(Mix::Positive);
    spoilage = positive.worst < spoilage.worst ? positive : prepare(mix);
  }
  if (spoilage.least == 1) {
    fail(ErrorKind::Argument,
         "every result is NaN or infinite on {} inputs, so a check would prove nothing; tune it on "
         "tensors that give numbers",
         subject_.has_callers_inputs ? "these" : "generated");
  }
  if (spoilage.worst > kMost) {
    log(LogLevel::Warn, "{}: {:.0f}% of {} is NaN or infinite, so its check proves little",
        subject_.name, 100 * spoilage.worst, spoilage.output);
  }
}

Trials::Entry& Trials::entry_of(const codegen::Schedule& schedule) {
  const auto found = std::ranges::find(entries_, schedule, &Entry::schedule);
  if (found != entries_.end()) return *found;
  Entry& entry = entries_.emplace_back(Entry{schedule, {codegen::to_string(schedule)}});
  const auto fatal = monitor_.fatal.find(entry.trial.schedule);
  if (fatal != monitor_.fatal.end()) entry.trial.fault = fatal->second;
  return entry;
}

void Trials::compile(Entry& entry) const {
  try {
    entry.pipeline.emplace(workbench_.device, subject_.specialization.problem, entry.schedule);
  } catch (const Error& error) {
    // The first schedule is the one that a call would get, so the user or the machine is at fault.
    if (&entry == &entries_.front() && error.kind() != ErrorKind::Internal) throw;
    entry.trial.fault = std::string("it didn't compile: ") + error.what();
  }
}

void Trials::compile(std::span<const codegen::Schedule> schedules,
                     const std::function<void()>& meanwhile) {
  std::vector<std::function<void()>> jobs;
  if (meanwhile) jobs.push_back(meanwhile);
  const size_t known = entries_.size();
  for (const codegen::Schedule& schedule : schedules) entry_of(schedule);
  for (size_t i = known; i < entries_.size(); ++i) {
    if (entries_[i].trial.fault.empty()) jobs.emplace_back([this, i] { compile(entries_[i]); });
  }
  if (jobs.empty()) return;
  monitor_.progress("compiling", 0);
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> done = 0;
  parallel_for(std::ssize(jobs), [&](int64_t job) {
    jobs[job]();
    const double fraction = ++done / static_cast<double>(jobs.size());
    if (std::this_thread::get_id() == caller) monitor_.progress("compiling", fraction);
  });
}

void Trials::judge(Entry& entry) {
  monitor_.running(entry.trial.schedule);
  fixture_->run(*entry.pipeline);
  monitor_.running({});
  if (!fixture_->is_workspace_intact(*entry.pipeline)) {
    entry.trial.fault = "it wrote outside its workspace";
    return;
  }
  const Verdict verdict = checker_->judge();
  const auto& stages = subject_.specialization.problem.plan.stages;
  if (!verdict.fault.empty() &&
      std::ranges::count(stages, codegen::Stage::Map, &codegen::Stage::kind) < std::ssize(stages)) {
    require_modelled_unit(workbench_.device);
  }
  for (Entry& other : entries_) {
    const bool is_blamed = verdict.blames_earlier ? other.is_checked : &other == &entry;
    if (!is_blamed || !other.trial.fault.empty()) continue;
    other.trial.fault = verdict.fault;
    bits_differing_ += verdict.bits_differing;
  }
}

std::vector<codegen::Schedule> Trials::check(std::span<const codegen::Schedule> schedules) {
  compile(schedules, {});
  for (size_t i = 0; i < schedules.size(); ++i) {
    monitor_.progress("checking", static_cast<double>(i) / schedules.size());
    Entry& entry = entry_of(schedules[i]);
    if (!entry.is_checked && entry.trial.fault.empty()) judge(entry);
    entry.is_checked = true;
  }
  std::vector<codegen::Schedule> right;
  std::ranges::copy_if(schedules, std::back_inserter(right),
                       [&](const codegen::Schedule& schedule) { return is_right(schedule); });
  return right;
}

bool Trials::is_right(const codegen::Schedule& schedule) const {
  const auto found = std::ranges::find(entries_, schedule, &Entry::schedule);
  return found != entries_.end() && found->is_checked && found->trial.fault.empty();
}

double Trials::microseconds(const codegen::Schedule& schedule) {
  if (!stopwatch_) stopwatch_.emplace(*fixture_, workbench_.instruments);
  Entry& entry = entry_of(schedule);
  monitor_.running(entry.trial.schedule);
  const bool is_first = !entry.recording;
  if (is_first) entry.recording = stopwatch_->record(*entry.pipeline);
  double time = stopwatch_->microseconds(*entry.recording);
  if (is_first && time * stopwatch_->calls() < kLongReplayMicroseconds) {
    time = stopwatch_->microseconds(*entry.recording);
  }
  monitor_.running({});
  return time;
}

void Trials::set_time(const codegen::Schedule& schedule, double microseconds) {
  entry_of(schedule).trial.microseconds = microseconds;
}

void Trials::report(Result& result) const {
  for (const Entry& entry : entries_) {
    if (entry.is_checked) result.trials.push_back(entry.trial);
  }
  result.bits_differing = bits_differing_;
  checker_->report(result);
  if (!stopwatch_) return;
  result.floor_microseconds = stopwatch_->floor_microseconds();
  result.calls_per_repetition = stopwatch_->calls();
}

}  // namespace isobit::tuner
