// What the copies of one Kernel share: its definition, and all that has been derived from it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/calls/schedule_choice.h"
#include "runtime/loading/pipeline.h"
#include "support/once_map.h"

namespace isobit::runtime {

// A kernel's types and sizes for one set of arguments.
struct Binding {
  Bindings bindings;
  const language::Program* program;
  std::vector<int64_t> dyn;
  std::vector<TensorView> views;  // Of all the parameters. Outputs that were left out have no data.
  DeviceId device;
};

// The code for one bucket of dyn sizes.
struct Selection {
  const Pipeline* pipeline;
  std::string schedule;
  std::string_view origin;
};

class KernelState {
 public:
  KernelState(language::Definition definition, Bindings bindings,
              std::optional<codegen::Schedule> forced);

  const language::Definition& definition() const { return definition_; }
  const Bindings& bindings() const { return bindings_; }
  const std::optional<codegen::Schedule>& forced() const { return forced_; }
  // Unlike an address, it is never reused.
  uint64_t serial() const { return serial_; }

  // Checks all but the data pointers. It needs no device.
  Binding bind(std::span<const TensorView> arguments);
  ScheduleChoice choose(const Specialization& specialization, std::span<const int64_t> dyn) const;
  // Compiles if need be. The result lives as long as this does.
  const Selection& select(const Binding& binding, Device& device);

 private:
  struct Variant {
    Specialization specialization;
    OnceMap<std::string, Pipeline> pipelines;
    // By the tables' generation and the bucket.
    OnceMap<std::pair<uint64_t, std::vector<int64_t>>, Selection> selections;
  };

  Selection make_selection(Variant& variant, const Binding& binding, Device& device) const;

  language::Definition definition_;
  Bindings bindings_;
  std::optional<codegen::Schedule> forced_;
  uint64_t serial_;
  OnceMap<std::string, language::Program> programs_;
  OnceMap<std::string, std::unique_ptr<Variant>> variants_;
};

}  // namespace isobit::runtime
