// The schedules tried on one subject: compiles, checks and times them, and keeps what became of
// each.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "tuner/checking/checker.h"
#include "tuner/search/stopwatch.h"

namespace isobit::tuner {

// What lasts from one subject to the next on a device.
struct Workbench {
  explicit Workbench(runtime::Device& device) : device(device), instruments(device) {}

  runtime::Device& device;
  Instruments instruments;
  InputStock stock;
};

// The link to whoever watches the work. Its functions are called on the thread that does it.
struct Monitor {
  // Gets a schedule just before it runs on the device, and nothing once it has.
  std::function<void(std::string_view schedule)> running = [](std::string_view) {};
  std::function<void(std::string_view activity, double fraction)> progress = [](auto, auto) {};
  // Schedules that took down an earlier worker, and how.
  std::map<std::string, std::string> fatal;
};

class Trials {
 public:
  // Compiles these schedules while it makes the inputs and runs the reference.
  Trials(Workbench& workbench, const Subject& subject, Task task, const Monitor& monitor,
         std::span<const codegen::Schedule> schedules);

  // The schedules that give the right bits, in their order.
  std::vector<codegen::Schedule> check(std::span<const codegen::Schedule> schedules);
  // Whether a schedule has been checked, and nothing since has shown it wrong.
  bool is_right(const codegen::Schedule& schedule) const;

  // One measurement of a call, under a schedule that is right.
  double microseconds(const codegen::Schedule& schedule);
  // The time that the report gives for it.
  void set_time(const codegen::Schedule& schedule, double microseconds);

  void report(Result& result) const;

 private:
  struct Entry {
    codegen::Schedule schedule;
    Trial trial;
    bool is_checked = false;
    std::optional<runtime::Pipeline> pipeline;
    std::unique_ptr<runtime::Recording> recording;
  };

  void prepare_check(Mix mix);
  Entry& entry_of(const codegen::Schedule& schedule);
  void compile(std::span<const codegen::Schedule> schedules,
               const std::function<void()>& meanwhile);
  void compile(Entry& entry) const;
  void judge(Entry& entry);

  Workbench& workbench_;
  const Subject& subject_;
  const Monitor& monitor_;
  std::optional<Fixture> fixture_;
  std::optional<Checker> checker_;
  std::optional<Stopwatch> stopwatch_;
  std::deque<Entry> entries_;  // Last, because recordings refer to all the above.
  int64_t bits_differing_ = 0;
};

}  // namespace isobit::tuner
