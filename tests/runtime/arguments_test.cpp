// The shipped kernels on the sizes, strides and indices that have broken other kernel libraries.
#include <algorithm>
#include <mutex>
#include <numeric>

#include "isobit/moe.h"
#include "isobit/selftest.h"
#include "support/thread_pool.h"
#include "tests/common/failure.h"
#include "tests/common/forked.h"
#include "tests/runtime/rig.h"

namespace isobit::testing {
namespace {

using ::testing::Each;
using Arguments = OnEachDevice;

Bindings moe_sizes(int64_t tokens, int64_t experts = 4, int64_t hidden = 64, int64_t inner = 64) {
  return bf16({{"T", tokens}, {"S", 2}, {"E", experts}, {"H", hidden}, {"I", inner}});
}

constexpr std::array kMoeKernels{"moe", "moe_fp8"};

// Calls `test` on a small case of each shipped kernel, in which every dyn size is `rows`.
void for_each_kernel(int64_t rows, const std::function<void(const Case&)>& test) {
  Workload cases = selftest_workload();
  const auto name = [](const Case& item) { return item.kernel.signature().name; };
  cases.erase(std::ranges::unique(cases, {}, name).begin(), cases.end());
  parallel_for(std::ssize(cases), [&](int64_t i) {
    Case& item = cases[i];
    SCOPED_TRACE(name(item));
    for (const std::string& size : item.kernel.signature().dyn_sizes) {
      item.bindings.sizes[size] = rows;
    }
    for (const char* size : {"R", "R2"}) {  // The rows of the pads, which aren't dyn.
      if (item.bindings.sizes.contains(size)) item.bindings.sizes[size] = rows;
    }
    item.kernel = item.kernel.with_bindings(item.bindings);
    test(item);
  });
}

// Its scalars are positive, as an epsilon must be.
Rig rig_for(runtime::Device& device, const Case& item) {
  Rig rig(device, item.kernel, item.bindings);
  for (const Parameter& parameter : item.kernel.signature().parameters) {
    if (parameter.axes.empty()) rig.set(parameter.name, {0.25});
  }
  return rig;
}

TEST_P(Arguments, RowStridesPast32BitsInEveryKernel) {
  // A GPU has room for only one such tensor at a time.
  std::mutex memory;
  for_each_kernel(3, [&](const Case& item) {
    int placed = 0;
    for (const Parameter& parameter : item.kernel.signature().parameters) {
      for (const int64_t pitch : {int64_t{1} << 30, int64_t{1} << 31}) {
        const std::lock_guard lock(memory);
        Rig rig = rig_for(device(), item);
        const TensorView& view = rig.argument(parameter.name);
        if (view.rank < 2 || view.shape[0] != 3) continue;
        rig.place(parameter.name, {pitch}).expect_exact();
        ++placed;
      }
    }
    EXPECT_GT(placed, 0);
  });
}

TEST_P(Arguments, MisalignedOutputsAfterAnAlignedCallInEveryKernel) {
  for_each_kernel(3, [&](const Case& item) {
    Rig rig = rig_for(device(), item);
    rig.expect_exact();
    for (const Parameter& parameter : item.kernel.signature().parameters) {
      if (parameter.role != Role::Input) rig.place(parameter.name, {}, 1);
    }
    rig.expect_exact();
  });
}

TEST_P(Arguments, TransposedInputsInEveryKernel) {
  for_each_kernel(3, [&](const Case& item) {
    Rig rig = rig_for(device(), item);
    for (const Parameter& parameter : item.kernel.signature().parameters) {
      if (parameter.role != Role::Input) continue;
      const auto sizes = rig.argument(parameter.name).sizes();
      std::vector<int64_t> strides(sizes.size());
      std::exclusive_scan(sizes.begin(), sizes.end(), strides.begin(), 1, std::multiplies());
      rig.place(parameter.name, strides);
    }
    rig.expect_exact();
  });
}

TEST_P(Arguments, NoRowsLaunchNothingInEveryKernel) {
  const int64_t work = counter("launches") + counter("compiles");
  for_each_kernel(0, [&](const Case& item) {
    Rig rig = rig_for(device(), item);
    ASSERT_TRUE(std::ranges::any_of(rig.arguments(), [](auto& x) { return x.data == nullptr; }));
    rig.kernel().launch(rig.arguments());
  });
  EXPECT_EQ(counter("launches") + counter("compiles"), work);
}

TEST_P(Arguments, ExpertStridePast32Bits) {
  for (const char* name : kMoeKernels) {
    Rig(device(), name, moe_sizes(3, 3))
        .set("expert", {2, 2, 2, 0, 1, 2})
        .place("w13", {1 << 30, 64, 1})
        .place("w2", {1 << 30, 64, 1})
        .expect_exact();
  }
}

TEST_P(Arguments, MoreThan65535Rows) {
  Rig(device(), "silu_and_mul", bf16({{"T", 70'000}, {"D", 2}})).expect_exact();
  Rig(device(), "fused_gate_sigmoid_mul_add", bf16({{"T", 70'000}, {"H", 2}})).expect_exact();
}

// On a GPU the per-slot outputs have more than 2^31 elements.
TEST_P(Arguments, LastOfVeryManyTokensEqualsThatTokenAlone) {
  const bool is_gpu = device().target().is_gpu();
  const int64_t tokens = is_gpu ? 270'000 : 66'000;
  Bindings sizes = moe_sizes(1, 5, is_gpu ? 1024 : 16, 16);
  sizes.sizes["S"] = is_gpu ? 8 : 2;
  Rig alone(device(), "moe", sizes);
  const Bits wanted = alone.expect_exact();

  std::vector<TensorView>& arguments = alone.arguments();
  std::vector<runtime::Buffer> memory;
  for (const int i : {0, 3, 4, 5}) {
    TensorView& view = arguments[i];
    const size_t row_bytes = view.elements() * size_of(view.dtype);
    std::byte* data = memory.emplace_back(device(), tokens * row_bytes).data();
    device().fill(data, 0, tokens * row_bytes, nullptr);
    device().copy(data + (tokens - 1) * row_bytes, view.data, row_bytes, nullptr);
    view.data = data;
    view.shape[0] = tokens;
  }
  const TensorView last = rows_of(arguments[5], tokens - 1, 1);
  for (const Kernel& kernel : alone.main_loops()) {
    device().fill(last.data, 0xff, last.elements() * size_of(last.dtype), nullptr);
    kernel.launch(arguments, nullptr, alone.workspace(kernel));
    EXPECT_EQ(read_tensor(device(), last), wanted) << kernel.prepare(arguments).schedule;
  }
}

TEST_P(Arguments, NoRowsAndNullPointersLaunchNothing) {
  const Kernel moe = Kernel::load("moe");
  Rig empty(device(), moe, moe_sizes(0));
  ASSERT_EQ(empty.argument("x").data, nullptr);
  const int64_t work = counter("launches") + counter("compiles");
  moe.launch(empty.arguments());
  Rig no_columns(device(), "silu_and_mul", bf16({{"T", 3}, {"D", 0}}));
  no_columns.kernel().launch(no_columns.arguments());
  EXPECT_EQ(counter("launches") + counter("compiles"), work);
  Rig(device(), moe, moe_sizes(3)).expect_exact();
}

TEST_P(Arguments, OddWidths) {
  for (const int64_t width : {1, 7, 12, 1234, 3420}) {
    Rig(device(), "silu_and_mul", bf16({{"T", 3}, {"D", width}})).expect_exact();
  }
}

TEST_P(Arguments, MisalignedOutputAfterAnAlignedCall) {
  Rig rig(device(), "silu_and_mul", bf16({{"T", 4}, {"D", 40}}));
  rig.expect_exact();
  rig.place("y", {40, 1}, 1).expect_exact();
  rig.place("y", {46, 1}).expect_exact();
}

TEST_P(Arguments, SlicedTransposedReversedAndBroadcastInputs) {
  Rig rig(device(), "silu_and_mul", bf16({{"T", 4}, {"D", 576}}));
  rig.place("x", {2304, 1}).expect_exact();
  rig.place("x", {1, 4}).expect_exact();
  rig.place("x", {-1152, -1}).expect_exact();

  std::vector<double> same_rows = rig.host().values("x");
  for (size_t i = 1152; i < same_rows.size(); ++i) same_rows[i] = same_rows[i - 1152];
  rig.set("x", same_rows).place("x", {0, 1}).expect_exact();
}

TEST_P(Arguments, MisalignedAndTransposedMoeOperands) {
  Rig rig(device(), "moe", moe_sizes(5));
  rig.place("x", {67, 1}, 1).place("y", {65, 1}, 3).expect_exact();
  rig.place("w2", {64 * 64, 1, 64}).place("expert", {1, 5}).expect_exact();
}

TEST_P(Arguments, AnOutputMayInterleaveWithAnInputButNotOverlapIt) {
  Rig rig(device(), "silu_and_mul", bf16({{"T", 4}, {"D", 8}}));
  // Room for both: x is columns 0 to 15 of a buffer, and y columns 16 to 23.
  rig.place("x", {48, 1});
  TensorView& x = rig.argument("x");
  TensorView& y = rig.argument("y");
  x.strides[0] = y.strides[0] = 24;
  y.data = static_cast<uint16_t*>(x.data) + 16;
  rig.expect_exact();

  const auto launch = [&] { rig.kernel().launch(rig.arguments()); };
  for (const int column : {0, 8, 15, 17}) {
    y.data = static_cast<uint16_t*>(x.data) + column;
    EXPECT_THAT(launch, fails_with(ErrorKind::Argument, "y is written, but overlaps x")) << column;
  }
  rig.place("y", {0, 1});
  EXPECT_THAT(launch, fails_with(ErrorKind::Argument, "its own elements overlap"));
}

TEST_P(Arguments, OddMoeSizes) {
  constexpr std::array kWidths{1, 48, 96, 192, 360};
  parallel_for(kWidths.size(), [&](int64_t i) {
    Rig(device(), "moe", moe_sizes(3, 3, 200, kWidths[i])).expect_exact();
  });
}

// The last block of each axis is short, and the random scales all differ.
TEST_P(Arguments, Fp8WithPartBlocks) {
  Rig(device(), "moe_fp8", moe_sizes(3, 3, 200, 192)).expect_exact();
}

TEST_P(Arguments, TokenWithNoLocalExpertIsZeroThoughTheWorkspaceIsNan) {
  Bindings sizes = moe_sizes(3, 2);
  sizes.sizes["G"] = 4;
  for (const std::optional<DType> codes : {std::optional<DType>(), {DType::E4M3}}) {
    const Kernel mapped = Kernel::from_source(moe_source({.codes = codes, .expert_map = true}));
    const Bits y = Rig(device(), mapped, sizes)
                       .set("expert_map", {0, 1, -1, -1})
                       .set("topk_ids", {0, -1, -1, -1, 3, 1})
                       .expect_exact();
    EXPECT_THAT(Bits(y.begin() + 64, y.begin() + 128), Each(0));
    EXPECT_NE(y.back(), 0);
  }
}

TEST_P(Arguments, WildRepeatedAndLopsidedExpertIds) {
  for (const char* name : kMoeKernels) {
    for (const DType width : {DType::I32, DType::I64}) {
      Bindings sizes = moe_sizes(3);
      sizes.dtypes["expert"] = width;
      Rig rig(device(), name, sizes);
      // As an i32, 2^32 would be expert 0.
      const double wildest = width == DType::I32 ? INT32_MIN : 0x1p32;
      rig.set("expert", {4, 1, INT32_MAX, -2, wildest, 3}).expect_exact();
      rig.set("expert", {2, 2, 2, 2, 2, 2}).expect_exact();
      rig.set("expert", {0, 0, 1, 3, 3, 3}).expect_exact();
    }
  }
}

TEST_P(Arguments, ATokensBitsDoNotDependOnItsBatch) {
  const Kernel moe = Kernel::load("moe");
  Rig alone(device(), moe, moe_sizes(1));
  const Bits wanted = alone.set("expert", {3, 1}).expect_exact();
  for (const int64_t tokens : {2, 17, 65, 513, 4097}) {
    Rig batch(device(), moe, moe_sizes(tokens));
    for (const char* name : {"w13", "w2"}) batch.set(name, alone.host().values(name));
    for (const std::string_view name : {"x", "weight", "expert"}) {
      std::vector<double> values = batch.host().values(name);
      for (double& value : values) value *= name == "x" ? 100 : 1;
      const std::vector<double> token = alone.host().values(name);
      std::ranges::copy(token, values.begin());
      std::ranges::copy_backward(token, values.end());
      batch.set(name, values);
    }
    const Bits y = batch.expect_exact();
    EXPECT_EQ(Bits(y.begin(), y.begin() + 64), wanted) << tokens;
    EXPECT_EQ(Bits(y.end() - 64, y.end()), wanted) << tokens;
  }
}

TEST_P(Arguments, ADotOfNegativeZerosIsPositiveZero) {
  Rig rig(device(), "gemm", bf16({{"M", 2}, {"N", 8}, {"K", 64}}));
  rig.set("a", std::vector<double>(2 * 64, -1)).set("b", std::vector<double>(8 * 64, 0));
  EXPECT_THAT(rig.expect_exact(), Each(0));
}

TEST_P(Arguments, IndicesOutOfRangeReadZerosOrAreErrorsOnRequest) {
  for (const int64_t rows : {4, 0}) {
    Rig rig(device(), "gather", bf16({{"M", 1}, {"P", rows}, {"K", 8}}));
    EXPECT_THAT(rig.set("row", {4}).expect_exact(), Each(0));
    const ScopedVariable checks("ISOBIT_CHECK_INDICES", "1");
    EXPECT_THAT([&] { rig.kernel().launch(rig.arguments()); },
                fails_with(ErrorKind::Argument, "row[0]"));
    if (rows > 0) rig.set("row", {-4}).expect_exact();
  }
}

TEST_P(Arguments, TensorsOnTwoDevicesAreAnError) {
  Rig rig(device(), "silu_and_mul", bf16({{"T", 1}, {"D", 8}}));
  rig.argument("y").device = {DeviceKind::Cuda, 7};
  EXPECT_THAT([&] { rig.kernel().launch(rig.arguments()); },
              fails_with(ErrorKind::Argument, "y is on cuda:7, but x is on " + GetParam()));
}

TEST(HostArguments, MayHaveAnyDeviceIndex) {
  Rig rig(runtime::open_device({}), "silu_and_mul", bf16({{"T", 1}, {"D", 8}}));
  rig.argument("y").device.index = -1;
  EXPECT_EQ(rig.kernel().outputs(rig.arguments()).size(), 1);
}

ISOBIT_ON_EACH_DEVICE(Arguments);

}  // namespace
}  // namespace isobit::testing
