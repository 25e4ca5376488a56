// The FP8 layer in the wgmma main loop, on the emulator.

#include "tests/codegen/dot_calls.h"

namespace isobit::testing::dots {
namespace {

// Some of the experts that it names are out of range, on both sides.
Call layer(int t, int e, int s, int h, int i, std::string_view dtype = "bf16") {
  Call call{"moe_fp8", fmt::format("T={} E={} S={} H={} I={} F={}", t, e, s, h, i, dtype)};
  call.options.index_limit = e;
  return call;
}

TEST(EmulatedFp8Layer, FewTokens) {
  check("sm_90a", layer(3, 4, 2, 656, 192), "wgmma rows=16 depth=128 consumers=1 scan=1");
}

TEST(EmulatedFp8Layer, SortsForTheSecondProductAlone) {
  check("sm_90a", layer(3, 4, 2, 256, 128),
        "wgmma rows=16 depth=128 scan=1 | wgmma rows=16 depth=128");
}

TEST(EmulatedFp8Layer, ManyTokens) {
  check("sm_90a", layer(150, 2, 2, 272, 128, "f16"),
        "wgmma depth=128 unit=8 cluster=2 claim=1 | wgmma depth=128 unit=8 slices=2 spool=32");
}

TEST(EmulatedFp8Layer, ClustersThatTakeColumnsApart) {
  check("sm_90a", layer(9, 2, 2, 272, 384),
        "wgmma rows=96 depth=128 cluster=2 quantize=1 | wgmma rows=96 depth=128 cluster=2 claim=1");
}

TEST(EmulatedFp8Layer, SeveralStripsInATile) {
  check("sm_90a", layer(20, 2, 2, 1040, 256),
        "wgmma rows=32 depth=128 span=2 | wgmma rows=32 depth=128 span=8 claim=1");
}

TEST(EmulatedFp8Layer, QuantisesInTheFirstProduct) {
  for (const int width : {96, 128, 208}) {
    check("sm_90a", layer(130, 2, 2, 256, width),
          "wgmma rows=80 depth=128 quantize=1 | wgmma rows=48 depth=128");
  }
}

TEST(EmulatedFp8Layer, FlipsItsOperands) {
  check("sm_90a", layer(130, 2, 2, 272, 208),
        "wgmma flip=1 depth=128 quantize=1 cluster=2 | wgmma flip=1 depth=128 slices=2 span=2");
  check("sm_90a", layer(50, 2, 2, 656, 128, "f16"),
        "wgmma flip=1 rows=64 consumers=1 depth=128 | wgmma flip=1 depth=128 claim=1");
}

TEST(EmulatedFp8Layer, SeveralStepsAtOnce) {
  check("sm_90a", layer(5, 3, 2, 1024, 720),
        "wgmma rows=16 depth=128 consumers=1 batch=4 | wgmma rows=32 depth=128 batch=2 spool=32");
}

TEST(EmulatedFp8Layer, AnyLayout) {
  check("sm_90a", layer(9, 3, 2, 200, 131), "wgmma rows=16 depth=128");
  check("sm_90a", layer(9, 3, 2, 144, 48).with(Placing::Transposed, {"w13", "w2", "w2_scale"}),
        "wgmma rows=16 depth=128 spool=32");
}

TEST(EmulatedFp8Layer, ExpertsOfNoWidth) {
  check("sm_90a", layer(3, 2, 2, 128, 0), [](auto offered) { return offered[0]; });
}

// The counts are random, and some are out of range.
TEST(EmulatedFp8Layer, BatchesOfRowsThatAreQuantisedAlready) {
  const Call call{
      "import fused_experts kernel k = fused_experts(codes = e4m3, w1_scale = true, "
      "w2_scale = true, hidden_scale = true, layout = batched, weighted = false)",
      "E=4 M=7 H=256 I=128 F=bf16"};
  check("sm_90a", call.with(Placing::Transposed, {"hidden_scale"}),
        "wgmma rows=16 depth=128 quantize=1 | wgmma rows=16 depth=128 spool=32");
}

// --gtest_random_seed=N draws other cases.
TEST(EmulatedFp8Layer, RandomCallsUnderOfferedSchedules) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  const auto up_to = [&](int most) { return static_cast<int>(1 + random() % most); };
  for (int round = 0; round < 3; ++round) {
    Call call = layer(up_to(2 << up_to(5)), up_to(5), up_to(3), 16 * up_to(40), 16 * up_to(20));
    call.options.seed = random();
    scatter_layouts(call, {"x", "expert", "w13_scale", "w2_scale", "y"}, random);
    check("sm_90a", call, [&](auto offered) { return offered[random() % offered.size()]; });
  }
}

}  // namespace
}  // namespace isobit::testing::dots
