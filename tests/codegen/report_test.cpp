// The report of a kernel's launches, workspace and missed fusions.
#include <gmock/gmock.h>

#include "isobit/kernel.h"
#include "tests/common/trial.h"

namespace isobit::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

std::string report_of(const Kernel& kernel, std::string_view bindings) {
  return kernel.compile(parse_bindings(bindings), "sm_90a", Emit::Report).at(0).bytes;
}

Kernel two_stages() {
  return Kernel::from_source(R"(kernel k(x: f32[dyn T, P, 40]) -> (y: f32[T]) {
                                  let total[t, p] = sum(h: x[t, p, h])
                                  y[t] = fold(p < P: total[t, p])
                                })",
                             {}, "k.kern");
}

TEST(Report, NamesEachLaunchEachStoredValueAndWhy) {
  EXPECT_EQ(
      report_of(two_stages().with_schedule("map | map"), "T=64 P=8"),
      "k for sm_90a with T=64\n"
      "forced schedule: map | map\n\n"
      "2 launches\n"
      "  1. isobit_k: 32 blocks of 128 threads, computing total\n"
      "  2. isobit_k_1: 1 block of 128 threads, computing y\n\n"
      "2048 bytes of workspace\n"
      "  total: f32[64, 8], 2048 bytes, from line 2\n\n"
      "2 missed fusions\n"
      "  k.kern:2: `total` is stored, as one thread takes all the terms of a fold, so only "
      "stored ones are computed in parallel\n"
      "  k.kern:3: `y` doesn't share the launch of `total`, as the schedule keeps them apart, "
      "though a greater `fuse` is legal\n");
}

TEST(Report, AValueThatStaysInABlockIsNoMissedFusion) {
  EXPECT_THAT(report_of(two_stages().with_schedule("map fuse=1 | map"), "T=64 P=8"),
              AllOf(HasSubstr("1 launch\n"), HasSubstr("computing total, y"),
                    HasSubstr("\n0 bytes of workspace"), HasSubstr("\n0 missed fusions")));
}

TEST(Report, SaysWhatKeepsStagesApart) {
  EXPECT_THAT(report_of(two_stages(), "T=64 P=9000"), HasSubstr("over 32 KiB"));
}

TEST(Report, ShowsAComputedOperandOfADot) {
  const Kernel kernel = Kernel::from_source(
      R"(kernel k(x: bf16[dyn T, 64], w: bf16[32, 64]) -> (y: f32[T, 32]) {
           let scaled[n, h] = bf16(w[n, h] * 0.5)
           y[t, n] = dot(h: x[t, h], scaled[n, h])
         })");
  EXPECT_THAT(report_of(kernel, "T=4"), AllOf(HasSubstr("scaled: bf16[32, 64], 4096 bytes"),
                                              HasSubstr(":2: `scaled` is stored, as a dot")));
}

TEST(Report, WarnsOfATopThatComparesAllPairs) {
  const Kernel kernel =
      Kernel::from_source("kernel k(x: i64[5000]) -> (y: i64[9]) { y[j] = top(j, v: x[v]) }");
  EXPECT_THAT(report_of(kernel, ""), HasSubstr(":1: this `top` is slow for many candidates"));
}

}  // namespace
}  // namespace isobit::testing
