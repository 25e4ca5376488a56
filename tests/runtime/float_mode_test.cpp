// The caller's floating-point mode changes nothing that isobit compiles, generates or reads.
#include <gmock/gmock.h>
#include <xmmintrin.h>

#include <cfenv>

#include "isobit/tuning.h"
#include "support/json.h"
#include "tests/common/scratch.h"

namespace isobit::testing {
namespace {

class FloatMode : public ::testing::TestWithParam<int> {
 protected:
  // Under this rounding mode, with subnormals flushed and taken as zero.
  template <typename Body>
  static auto in_odd_mode(const Body& body) {
    std::fenv_t saved;
    std::fegetenv(&saved);
    std::fesetround(GetParam());
    _mm_setcsr(_mm_getcsr() | 0x8040);
    auto result = body();
    EXPECT_EQ(std::fegetround(), GetParam());
    std::fesetenv(&saved);
    return result;
  }

  ScratchFolder scratch_;
  ScopedVariable cache_{"ISOBIT_CACHE_DIR", scratch_.path() / "cache"};
};

// Its constants are known only once N is, and one is subnormal.
Kernel with_folded_constants() {
  return Kernel::from_source(R"(
kernel k(x: f32[N]) -> (y: f32[N], z: f32[N]) {
  y[n] = x[n] * (f32(1) / f32(N)) + f32(5) / f32(N) + f32(N * 8388607)
  z[n] = x[n] * (from_bits(0x800000) / f32(N))
})");
}

TEST_P(FloatMode, ChangesNoCompiledCode) {
  for (const char* target : {"host", "sm_90a"}) {
    const auto compile = [&](const Kernel& kernel) {
      return kernel.compile({.sizes = {{"N", 3}}}, target, Emit::Llvm).at(0).bytes;
    };
    const Kernel kernel = with_folded_constants();
    EXPECT_EQ(in_odd_mode([&] { return compile(kernel); }), compile(with_folded_constants()));
  }
}

TEST_P(FloatMode, ChangesNoGeneratedInput) {
  const auto check = [] {
    const Case item{with_folded_constants(), {.sizes = {{"N", 300}}}};
    const Result result = run_sweep({item}, {.devices = {DeviceId()}}).at(0);
    EXPECT_EQ(result.rows_compared, 2 * 300);
    EXPECT_FALSE(result.has_fault());
    return result.output_hash;
  };
  EXPECT_EQ(in_odd_mode(check), check());
}

TEST_P(FloatMode, ChangesNoNumberInAFile) {
  EXPECT_EQ(in_odd_mode([] { return parse_json("[0.1, 0.3]", ""); }), nlohmann::json({0.1, 0.3}));
}

INSTANTIATE_TEST_SUITE_P(, FloatMode, ::testing::Values(FE_TOWARDZERO, FE_UPWARD));

}  // namespace
}  // namespace isobit::testing
