// One call of a kernel on a real device, with seeded inputs in any layout, against the reference.
#pragma once

#include <gtest/gtest.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "isobit/kernel.h"
#include "runtime/calls/specialization.h"
#include "runtime/devices/device.h"
#include "tests/common/host_tensors.h"
#include "tests/common/scratch.h"

namespace isobit::testing {

using Bits = std::vector<uint64_t>;

// With F = bf16.
Bindings bf16(std::map<std::string, int64_t, std::less<>> sizes);

// These take any strides, and touch no more memory than they need to.
void write_tensor(runtime::Device& device, const TensorView& to, const TensorView& compact_on_host);
Bits read_tensor(runtime::Device& device, const TensorView& from);

// `count` positions of a view's first axis.
TensorView rows_of(TensorView view, int64_t first, int64_t count);

class Rig {
 public:
  Rig(runtime::Device& device, Kernel kernel, const Bindings& bindings);
  Rig(runtime::Device& device, std::string_view shipped, const Bindings& bindings)
      : Rig(device, Kernel::load(shipped), bindings) {}

  // The inputs' values. Outputs start as NaN.
  HostTensors& host() { return host_; }
  Rig& set(std::string_view name, const std::vector<double>& values);
  // Gives an argument new memory: these strides, `offset` elements past an aligned address.
  Rig& place(std::string_view name, const std::vector<int64_t>& strides, int64_t offset = 0);

  const Kernel& kernel() const { return kernel_; }
  std::vector<TensorView>& arguments() { return arguments_; }
  TensorView& argument(std::string_view name) { return arguments_[find(name)]; }

  // Memory that is full of NaN, and lasts as long as the rig.
  Workspace workspace(const Kernel& kernel);
  void upload();
  // The bits of all that the kernel writes: on the device now, and by the reference.
  Bits actual();
  Bits expected();

  // The kernel, then the kernel forced onto each other main loop that serves these arguments.
  std::vector<Kernel> main_loops();
  // Runs each of those, expects the reference's bits, and returns them.
  Bits expect_exact();

 private:
  size_t find(std::string_view name) const;
  std::byte* allocate(int64_t bytes);

  runtime::Device& device_;
  Kernel kernel_;
  Bindings bindings_;
  language::Program program_;
  std::vector<int64_t> dyn_;
  HostTensors host_;
  std::vector<TensorView> arguments_;
  std::vector<std::shared_ptr<void>> memory_;
};

// A test with a cache of its own.
class WithCache : public ::testing::Test {
 protected:
  std::string path(const char* name) const { return scratch_.path() / name; }

 private:
  ScratchFolder scratch_;
  ScopedVariable cache_{"ISOBIT_CACHE_DIR", path("cache")};
};

// A test that runs on each kind of device, and is skipped where there is none.
class OnEachDevice : public WithCache, public ::testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override;

  runtime::Device& device() { return runtime::open_device(parse_device(GetParam())); }
};

#define ISOBIT_ON_EACH_DEVICE(Suite)                                           \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::Values("cpu", "cuda", "hip"), \
                           [](const auto& test) { return test.param; })

}  // namespace isobit::testing
