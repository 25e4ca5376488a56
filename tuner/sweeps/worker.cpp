#include "tuner/sweeps/worker.h"

#include "support/error.h"
#include "support/json.h"
#include "support/thread_pool.h"
#include "tuner/search/tasks.h"
#include "tuner/sweeps/lookahead.h"
#include "tuner/sweeps/results.h"

namespace isobit::tuner {
namespace {

using nlohmann::json;

// Past this many, it is the kernel or the device that is broken, and each costs seconds.
constexpr size_t kMaxFatalSchedules = 8;

Result failure(std::string name, ErrorKind kind, std::string message) {
  return {.status = Result::Failed,
          .error = std::move(message),
          .error_kind = kind,
          .name = std::move(name)};
}

void tell(const Channel& parent, const char* subject, json news) {
  parent.send(json_text({{subject, std::move(news)}}));
}

}  // namespace

Clock::time_point time_after(double seconds) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(
                            std::chrono::duration<double>(std::min(seconds, 1e9)));
}

Result run_case(const Case& item, const SweepOptions& options, Workbench& workbench,
                const Monitor& monitor) {
  try {
    return perform(options.task, subject_of(item, workbench.device.target()), options.each,
                   workbench, monitor);
  } catch (const Error& error) {
    return failure(name_of(item), error.kind(), error.what());
  } catch (const std::bad_alloc&) {
    return failure(name_of(item), ErrorKind::OutOfMemory, "the host is out of memory");
  }
}

void Worker::serve(Channel& parent) const {
  std::optional<Workbench> workbench;
  try {
    workbench.emplace(open_(device_));
  } catch (const Error& error) {
    return tell(parent, "no_device", error.what());
  }
  // Two cores stay free, so that nothing delays the thread that times.
  const Lookahead lookahead(workbench->device, workload_, options_, thread_count() - 2);
  Monitor monitor{[&](std::string_view schedule) { tell(parent, "running", schedule); },
                  [&](std::string_view activity, double fraction) {
                    if (options_.on_progress) tell(parent, "progress", {activity, fraction});
                  }};
  while (const auto line = parent.receive()) {
    const json request = json::parse(*line);
    request["fatal"].get_to(monitor.fatal);
    const Case& item = workload_[request["index"].get<size_t>()];
    tell(parent, "result", encode(run_case(item, options_, *workbench, monitor)));
  }
}

void Worker::start(size_t index) {
  current_ = index;
  fatal_.clear();
  send_case();
}

void Worker::send_case() {
  if (!process_) process_.emplace([this](Channel& parent) { serve(parent); });
  process_->channel().send(json_text({{"index", *current_}, {"fatal", fatal_}}));
}

double Worker::timeout_seconds() const {
  return options_.timeout_seconds.value_or(device_.kind == DeviceKind::Cpu ? 300 : 10);
}

std::optional<Result> Worker::advance(bool is_readable) {
  std::optional<Result> result;
  if (is_readable) {
    do {
      const auto line = process_->channel().receive();
      result = line ? handle(*line) : recover("it crashed: " + process_->end());
    } while (!result && process_->channel().has_line());
  } else if (Clock::now() >= deadline_) {
    result = recover(fmt::format("it hung for {:g} s", timeout_seconds()));
  }
  if (result) current_.reset();
  return result;
}

std::optional<Result> Worker::handle(const std::string& line) {
  const json message = json::parse(line);
  const std::string& subject = message.begin().key();
  const json& news = message.front();
  if (subject == "no_device") throw Error(ErrorKind::Environment, news.get<std::string>());
  if (subject == "progress") {
    options_.on_progress(*current_, news[0].get<std::string>(), news[1].get<double>());
    return std::nullopt;
  }
  if (subject == "running") {
    news.get_to(running_);
    deadline_ = running_.empty() ? Clock::time_point::max() : time_after(timeout_seconds());
    return std::nullopt;
  }
  Result result = decode_result(news);
  if (result.status != Result::Failed) return result;
  if (!running_.empty() && result.error_kind == ErrorKind::Environment) {
    return recover("it faulted: " + result.error);
  }
  stop();  // A GPU that has faulted stays unusable for its process.
  return result;
}

void Worker::stop() {
  process_.reset();
  running_.clear();
  deadline_ = Clock::time_point::max();
}

std::optional<Result> Worker::recover(const std::string& cause) {
  const std::string schedule = running_;
  stop();
  const std::string name = name_of(workload_[*current_]);
  if (schedule.empty()) {
    return failure(name, ErrorKind::Environment, "its worker process is gone; " + cause);
  }
  fatal_[schedule] = cause;
  if (fatal_.size() < kMaxFatalSchedules) {
    send_case();
    return std::nullopt;
  }
  Result result = failure(name, ErrorKind::Internal,
                          fmt::format("gave up after {} fatal schedules", fatal_.size()));
  for (const auto& [text, fault] : fatal_) result.trials.push_back({text, 0, fault});
  return result;
}

}  // namespace isobit::tuner

namespace isobit {

// NOLINTBEGIN: the library's macros.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DeviceId, kind, index)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DeviceDescription, id, name, target, sku, matrix_unit, driver,
                                   memory_bytes)
// NOLINTEND

std::vector<DeviceDescription> probe_devices() {
  tuner::ChildProcess child([](const tuner::Channel& parent) {
    try {
      parent.send(json_text(devices()));
    } catch (const Error& error) {
      parent.send(json_text(error.what()));
    }
  });
  const auto line = child.channel().receive();
  if (!line) fail(ErrorKind::Environment, "looking for devices crashed: {}", child.end());
  const nlohmann::json answer = nlohmann::json::parse(*line);
  if (answer.is_string()) throw Error(ErrorKind::Environment, answer.get<std::string>());
  return answer.get<std::vector<DeviceDescription>>();
}

}  // namespace isobit
