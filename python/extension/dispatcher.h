// The path of a call from Python. Python plans the first call of each layout: it checks the
// arguments, picks a kernel and says how the kernel sees them. Later calls only follow the plan.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>
#include <vector>

#include "borrow.h"
#include "isobit/kernel.h"

namespace isobit::python {

struct DispatchPlan {
  std::optional<Kernel> kernel;   // None if there is nothing to compute.
  std::vector<TensorView> views;  // The kernel's arguments. Their data is an offset in bytes.
  // Whose data each view has: positions among the call's tensors, followed by the allocated ones.
  std::vector<int> sources;
  nb::callable allocate;   // Returns a tuple of new tensors, which is the call's result.
  nb::callable workspace;  // Returns a new tensor of so many bytes.
  nb::callable stream;     // Returns the current stream, for tensors with no exchange table.
  nb::callable explain;    // Adds the caller's names to an error that has the kernel's.
  // If the caller gave a workspace: its position among the call's tensors, and its size.
  int workspace_source = -1;
  size_t workspace_bytes = 0;
};

class Dispatcher {
 public:
  explicit Dispatcher(nb::callable exporter) : borrower_(std::move(exporter)) {}

  // Runs planner(options, *tensors), which returns a DispatchPlan, unless it has already done so
  // for equal options and layouts. Then launches the plan, and returns what it allocated.
  nb::object call(nb::handle planner, nb::handle options, const nb::args& tensors);
  // Throws what call() would, and launches nothing.
  void check(nb::handle planner, nb::handle options, const nb::args& tensors);
  void forget_plans() { plans_.clear(); }
  // With a target, this thread's calls go to the interpreter, and `dot` rounds as it does there.
  // Returns the setting that it replaces.
  static std::optional<std::string> interpret(std::optional<std::string> target);

  // A call's arguments, alive for as long as this is.
  struct Bound {
    std::vector<Borrowed> tensors;
    nb::object allocated;
    std::vector<TensorView> views;
  };

  Bound bind(const DispatchPlan& plan, const nb::tuple& tensors);
  Borrower& borrower() { return borrower_; }

 private:
  nb::object find_plan(nb::handle planner, nb::handle options, const nb::args& tensors,
                       Bound& bound);
  template <typename Use>
  nb::object follow_plan(nb::handle planner, nb::handle options, const nb::args& tensors,
                         const Use& use);
  void complete(const DispatchPlan& plan, Bound& bound);

  Borrower borrower_;
  nb::dict plans_;
};

}  // namespace isobit::python
