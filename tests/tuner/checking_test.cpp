// What the checker catches, and the inputs that it checks on.

#include <cmath>
#include <numeric>
#include <set>

#include "isobit/moe.h"
#include "support/float16.h"
#include "tests/emulator/emulated_device.h"
#include "tests/tuner/rigged_device.h"
#include "tuner/checking/checker.h"
#include "tuner/search/floor.h"

namespace isobit::testing {
namespace {

using runtime::Launch;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::Ge;
using ::testing::HasSubstr;
using ::testing::Lt;

class Checking : public RiggedTest {
 protected:
  RiggedDevice::Rig flipping(int tensor, int64_t byte) {
    return {.misbehave = [=, this](const Launch& launch) {
      device_.run(launch);
      RiggedDevice::address_of(launch, tensor)[byte] ^= 1;
    }};
  }
};

TEST_F(Checking, CatchesOneFlippedBitAndNamesItsElement) {
  const Case item = make_case(Kernel::load("gather"), {"F=bf16", "M=4", "P=9", "K=256"});
  const Result clean = perform(Task::Check, item);
  EXPECT_FALSE(clean.has_fault());
  EXPECT_EQ(clean.bits_compared, 4 * 256 * 16);

  const std::string schedule = device_.rig(item, 0, flipping(2, 2 * (3 * 256 + 17)));
  const Result result = perform(Task::Check, item);
  EXPECT_EQ(result.bits_differing, 1);
  EXPECT_THAT(fault_of(result, schedule), HasSubstr("y[3, 17] is 0x"));
  EXPECT_EQ(result.schedule, "");
}

TEST_F(Checking, CatchesOneFlippedBitBehindAFingerprint) {
  for (const Case& item : {make_case(silu_, {"F=bf16", "T=512", "D=1024"}),
                           make_case(Kernel::load("gather"), {"F=f32", "M=512", "P=9", "K=512"})}) {
    const int output = static_cast<int>(item.kernel.signature().parameters.size()) - 1;
    const std::string schedule = device_.rig(item, 1, flipping(output, 4 * 77777));
    const Result result = perform(Task::Bench, item, {.schedule = schedule});
    ASSERT_EQ(result.bits_differing, 1) << "the flipped element must not be a NaN";
    EXPECT_EQ(perform(Task::Tune, item).bits_differing, 1);
  }
}

TEST_F(Checking, CatchesAKernelThatWritesNothing) {
  const Case item = make_case(silu_, {"F=bf16", "T=2", "D=1024"});
  const std::string idle = device_.rig(item, 1, {.misbehave = [](const Launch&) {}});
  EXPECT_THAT(fault_of(perform(Task::Check, item, {.exhaustive = true}), idle),
              HasSubstr("y[0, 0] is 0xa5a5"));
}

TEST_F(Checking, CatchesWritesBeforeAfterAndBetweenTheRows) {
  Case item = make_case(silu_, {"F=bf16", "T=2", "D=64"});
  item.placements["y"] = {.row_padding = 8};
  for (const int64_t byte : {-1, 2 * 64, 2 * (72 + 64)}) {
    const std::string schedule = device_.rig(item, 0, flipping(1, byte));
    EXPECT_EQ(fault_of(perform(Task::Check, item), schedule), "it wrote outside the elements of y");
  }
}

TEST_F(Checking, CatchesAWriteOutsideTheWorkspace) {
  const Case item = three_launches();
  const auto write_before_temporary = [&](const Launch& launch) {
    device_.run(launch);
    const int temporary =
        std::ranges::max(launch.step.arguments, {}, &codegen::Argument::index).index;
    RiggedDevice::address_of(launch, temporary)[-1000] = 0;
  };
  const std::string schedule = device_.rig(item, 0, {.misbehave = write_before_temporary});
  EXPECT_EQ(fault_of(perform(Task::Check, item), schedule), "it wrote outside its workspace");
}

TEST_F(Checking, ANanPayloadCountsInACopyAndNotInArithmetic) {
  const auto rig_payloads = [&](const Case& item) {
    int changed = 0;
    device_.rig(item, 0, {.misbehave = [&](const Launch& launch) {
                  device_.run(launch);
                  auto* y = reinterpret_cast<uint16_t*>(RiggedDevice::address_of(launch, 1));
                  for (int i = 0; i < 16 * 1024; ++i) {
                    if (!std::isnan(bf16_to_float(y[i]))) continue;
                    y[i] ^= 0x8000;
                    ++changed;
                  }
                }});
    const Result result = perform(Task::Check, item);
    EXPECT_GT(changed, 0);
    return result.has_fault();
  };
  EXPECT_FALSE(rig_payloads(make_case(silu_, {"F=bf16", "T=16", "D=1024"})));
  EXPECT_TRUE(rig_payloads(
      make_case(Kernel::load("pad"), {"F=bf16", "R=16", "C=1024", "R2=16", "C2=1024"})));
}

TEST_F(Checking, AKernelThatNeedsPositiveInputsIsNotCheckedOnNans) {
  const Case item =
      make_case(Kernel::from_source(
                    "kernel k(x: f32[dyn T, 64]) -> (y: f32[T]) { y[t] = sum(h: log(x[t, h])) }"),
                {"T=8"});
  EXPECT_FALSE(perform(Task::Check, item).has_fault());
  device_.rig(item, 0, {.misbehave = [](const Launch& launch) {
                std::fill_n(RiggedDevice::address_of(launch, 1), 8 * sizeof(float), 0xff);
              }});
  EXPECT_TRUE(perform(Task::Check, item).has_fault());
  EXPECT_TRUE(perform(Task::Bench, item).has_fault());
}

TEST_F(Checking, AReferenceOfNothingButNansIsRefused) {
  const Kernel kernel =
      Kernel::from_source("kernel k(x: f32[64]) -> (y: f32[64]) { y[i] = sqrt(-1.0 - abs(x[i])) }");
  const Result result = perform(Task::Check, make_case(kernel, {}));
  EXPECT_EQ(result.status, Result::Failed);
  EXPECT_THAT(result.error, HasSubstr("would prove nothing"));
}

TEST_F(Checking, EveryScheduleStartsFromTheSameInout) {
  Case item = make_case(Kernel::load("sigmoid_mul"), {"F=f16", "T=4", "H=2", "D=512"});
  for (const int64_t padding : {0, 3}) {
    item.placements["x"] = {.row_padding = padding};
    const Result result = perform(Task::Check, item, {.exhaustive = true});
    EXPECT_GT(result.trials.size(), 1);
    EXPECT_FALSE(result.has_fault());
  }
}

TEST_F(Checking, AllSchedulesReachesEveryCandidateOfEveryStage) {
  const Case item =
      make_case(Kernel::load("moe"), {"F=bf16", "T=4", "E=4", "S=2", "H=256", "I=128"});
  std::set<std::pair<int, size_t>> unseen;
  for (int stage = 0; stage < 3; ++stage) {
    for (size_t i = 0; i < device_.schedules(item, stage).size(); ++i) {
      unseen.emplace(stage, i);
      const auto note = [&, stage, i](const Launch& launch) {
        unseen.erase({stage, i});
        device_.run(launch);
      };
      device_.rig(item, i, {.misbehave = note}, stage);
    }
  }
  EXPECT_GT(unseen.size(), 3);
  EXPECT_FALSE(perform(Task::Check, item, {.exhaustive = true}).has_fault());
  EXPECT_THAT(unseen, ::testing::IsEmpty());
}

TEST_F(Checking, TheHashOfTheOutputsDoesNotDependOnStrides) {
  Case item = make_case(silu_, {"F=bf16", "T=5", "D=24"});
  const std::string compact = perform(Task::Check, item).output_hash;
  item.placements = {{"x", {.row_padding = 3, .offset = 1}}, {"y", {.strides = {1, 5}}}};
  EXPECT_EQ(perform(Task::Check, item).output_hash, compact);
  EXPECT_NE(perform(Task::Check, make_case(silu_, {"F=bf16", "T=5", "D=25"})).output_hash, compact);
}

// A fixture and a checker with a budget of a few rows.
struct Sampled {
  Sampled(runtime::Device& device, const Case& item, bool odd_values = false)
      : subject(tuner::subject_of(item, device.target())),
        fixture(device, subject, odd_values ? tuner::Mix::Odd : tuner::Mix::Ordinary, stock),
        instruments(device),
        checker(fixture, instruments, 1) {}

  // Runs the default schedule, and then flips a bit in that row of the last parameter.
  tuner::Verdict judge(std::optional<int64_t> spoiled_row = std::nullopt) {
    const codegen::Problem& problem = subject.specialization.problem;
    fixture.run({fixture.device(), problem, codegen::default_schedule(problem, subject.dyn)});
    const TensorView& y = fixture.arguments().back();
    if (spoiled_row) static_cast<uint16_t*>(y.data)[*spoiled_row * y.strides[0]] ^= 1;
    return checker.judge();
  }

  std::vector<double> values(size_t parameter) const {
    const tuner::HostTensor tensor =
        tuner::download(fixture.device(), fixture.arguments()[parameter]);
    std::vector<double> all;
    for (size_t at = 0; at < tensor.bytes().size(); at += size_of(tensor.view().dtype)) {
      all.push_back(load_double(&tensor.bytes()[at], tensor.view().dtype));
    }
    return all;
  }

  tuner::Subject subject;
  tuner::InputStock stock;
  tuner::Fixture fixture;
  tuner::Instruments instruments;
  tuner::Checker checker;
};

TEST_F(Checking, ASampleHoldsTheFirstRowAndTheLast) {
  Sampled sampled(device_, make_case(silu_, {"F=bf16", "T=1000", "D=16"}));
  EXPECT_THAT(sampled.judge(0).fault, HasSubstr("y[0, 0]"));
  EXPECT_THAT(sampled.judge(999).fault, HasSubstr("y[999, 0]"));
  Result result;
  sampled.checker.report(result);
  EXPECT_EQ(result.rows, 1000);
  EXPECT_EQ(result.rows_compared, 4);
  EXPECT_EQ(result.bits_compared, 4 * 16 * 16);
}

TEST_F(Checking, TheReferenceSettlesADisagreementOutsideTheSample) {
  const Case item = make_case(silu_, {"F=bf16", "T=1000", "D=1024"});
  Sampled right_first(device_, item);
  EXPECT_EQ(right_first.judge().fault, "");
  const tuner::Verdict later = right_first.judge(500);
  EXPECT_THAT(later.fault, HasSubstr("y[500, 0]"));
  EXPECT_FALSE(later.blames_earlier);

  Sampled wrong_first(device_, item);
  EXPECT_EQ(wrong_first.judge(500).fault, "");
  const tuner::Verdict earlier = wrong_first.judge();
  EXPECT_THAT(earlier.fault, HasSubstr("y[500, 0]"));
  EXPECT_TRUE(earlier.blames_earlier);
}

TEST_F(Checking, FingerprintsWorkUnderAGpusSchedules) {
  const auto gpu = emulated_device("sm_90a");
  tuner::Instruments instruments(*gpu);
  const std::array<int64_t, 1> shape{20000};
  const tuner::DeviceTensor tensor(*gpu, TensorView::compact(nullptr, DType::F16, shape));
  tensor.poison(0xff);
  const auto merged = instruments.fingerprint(tensor, true);
  const auto exact = instruments.fingerprint(tensor, false);
  uint16_t& element = static_cast<uint16_t*>(tensor.view().data)[12345];
  element = 0x7e00;
  EXPECT_EQ(instruments.fingerprint(tensor, true), merged);
  EXPECT_NE(instruments.fingerprint(tensor, false), exact);
  element = 0x7c00;
  EXPECT_NE(instruments.fingerprint(tensor, true), merged);
}

class Inputs : public RiggedTest {
 protected:
  Case moe(const std::string& tokens) const {
    return make_case(moe_, {"F=f16", tokens, "E=16", "S=4", "H=512", "I=32"});
  }

  static tuner::Demand demand_of(const Sampled& sampled) {
    std::vector<const tuner::HostTensor*> values;
    for (const auto& input : sampled.fixture.inputs()) {
      values.push_back(input ? &input->values : nullptr);
    }
    return tuner::demand_of(sampled.fixture, values);
  }

  static constexpr int kExpert = 4;
  static constexpr int kOutput = 5;
  Kernel moe_ = Kernel::load("moe");
};

TEST_F(Inputs, EachTokenGetsDistinctExpertsAndAResultOfOrdinarySize) {
  Sampled sampled(device_, moe("T=64"));
  const std::vector<double> experts = sampled.values(kExpert);
  EXPECT_THAT(experts, Each(AllOf(Ge(0), Lt(16))));
  for (auto row = experts.begin(); row != experts.end(); row += 4) {
    EXPECT_EQ(std::set(row, row + 4).size(), 4);
  }
  EXPECT_EQ(sampled.judge().fault, "");
  const std::vector<double> y = sampled.values(kOutput);
  EXPECT_THAT(std::sqrt(std::inner_product(y.begin(), y.end(), y.begin(), 0.0) / y.size()),
              AllOf(Ge(0.1), Lt(10)));
}

TEST_F(Inputs, ACheckHasBadIndicesAndNansButIsNotDrownedInThem) {
  Sampled sampled(device_, moe("T=64"), /*odd_values=*/true);
  const std::vector<double> experts = sampled.values(kExpert);
  EXPECT_THAT(experts, AllOf(::testing::Contains(Lt(0)), ::testing::Contains(Ge(16))));
  sampled.judge();
  const auto nans =
      std::ranges::count_if(sampled.values(kOutput), [](double y) { return std::isnan(y); });
  EXPECT_EQ(nans, 512);
}

TEST_F(Inputs, CodesFillTheirRangeAndTheirScalesKeepTheResultOrdinary) {
  const Case layer =
      make_case(Kernel::load("moe_fp8"), {"F=f16", "T=16", "E=4", "S=2", "H=384", "I=128"});
  for (const bool odd_values : {false, true}) {
    Sampled sampled(device_, layer, odd_values);
    EXPECT_THAT(sampled.values(1), AllOf(Each(Lt(449)), ::testing::Contains(Ge(300))));
    EXPECT_EQ(sampled.judge().fault, "");
    std::vector<double> y = sampled.values(kOutput + 2);
    EXPECT_LE(std::erase_if(y, [](double value) { return std::isnan(value); }),
              odd_values ? 384 : 0);
    EXPECT_THAT(std::sqrt(std::inner_product(y.begin(), y.end(), y.begin(), 0.0) / y.size()),
                AllOf(Ge(0.1), Lt(10)));
  }
}

TEST_F(Inputs, TheFloorOfFp8HasHalfTheBytesAndOnHopperTwiceTheRate) {
  const Case layer =
      make_case(Kernel::load("moe_fp8"), {"F=f16", "T=1", "E=8", "S=2", "H=256", "I=128"});
  constexpr double kWeights = 2 * 3 * 256 * 128;
  const tuner::Demand demand = demand_of(Sampled(*emulated_device("sm_90a"), layer));
  EXPECT_EQ(demand.bytes, kWeights + 4 * kWeights / (128 * 128) + 2 * 2 * 256 + 2 * (4 + 8));
  EXPECT_EQ(demand.matrix_flops, kWeights);
  EXPECT_EQ(demand_of(Sampled(*emulated_device("sm_80"), layer)).matrix_flops, 2 * kWeights);
}

TEST_F(Inputs, IntegersSuitTheirUse) {
  const Kernel kernel = Kernel::from_source(R"(
    kernel k(length: i32[dyn T], on: u8[T], count: i64[T], packed: u32[T], copied: i32[T])
        -> (y: f16[T, 100], z: i32[T]) {
      let last[t] = length[t] - 1
      y[t, i] = f16(if on[t] != 0 and i <= last[t] then f32(count[t] + (packed[t] >> 28)) else 0.0)
      z[t] = copied[t]
    })");
  const Sampled sampled(device_, make_case(kernel, {"T=256"}));
  using ::testing::Contains;
  EXPECT_THAT(sampled.values(0),
              AllOf(Each(AllOf(Ge(0), Lt(103))), Contains(Lt(9)), Contains(Ge(90))));
  EXPECT_GT(std::ranges::count(sampled.values(1), 0), 64);
  EXPECT_GT(std::ranges::count(sampled.values(1), 1), 64);
  EXPECT_THAT(sampled.values(2), AllOf(Each(AllOf(Ge(0), Lt(256))), Contains(Ge(100))));
  EXPECT_THAT(sampled.values(3), Contains(Ge(1 << 30)));
  EXPECT_THAT(sampled.values(4), Contains(Ge(1 << 30)));
}

TEST_F(Inputs, ZipfRoutingFallsAsOneOverTheRank) {
  const tuner::HostTensor drawn = tuner::generate(
      {.dtype = DType::U8, .shape = {40000, 1}, .positions = 100, .routing = Routing::Zipf});
  const auto count = [&](int rank) {
    return static_cast<double>(std::ranges::count(drawn.bytes(), std::byte(rank - 1)));
  };
  for (const int rank : {2, 3, 7}) EXPECT_NEAR(count(1) / count(rank), rank, 0.1 * rank);
}

TEST_F(Inputs, ASweepOverTokensKeepsItsWeights) {
  tuner::InputStock stock;
  const tuner::Subject one = tuner::subject_of(moe("T=1"), device_.target());
  const tuner::Subject two = tuner::subject_of(moe("T=2"), device_.target());
  const tuner::Fixture first(device_, one, tuner::Mix::Ordinary, stock);
  const tuner::Fixture second(device_, two, tuner::Mix::Ordinary, stock);
  EXPECT_NE(first.inputs()[0], second.inputs()[0]);
  EXPECT_EQ(first.inputs()[1], second.inputs()[1]);
  EXPECT_EQ(first.inputs()[2], second.inputs()[2]);
}

TEST_F(Inputs, TheFloorCountsOnlyTheExpertsThatAreTouched) {
  const auto gpu = emulated_device("sm_90a", 132);
  const tuner::Demand demand = demand_of(Sampled(*gpu, moe("T=1")));
  constexpr double kWeights = 4 * 3 * 512 * 32;
  EXPECT_EQ(demand.bytes, 2 * kWeights + 2 * 2 * 512 + 4 * (4 + 8));
  EXPECT_EQ(demand.matrix_flops, 2 * kWeights);
  EXPECT_DOUBLE_EQ(tuner::floor_microseconds({3e6, 989e6 / 2}, gpu->target(), 3e6), 1);
  EXPECT_DOUBLE_EQ(tuner::floor_microseconds({3e6, 989e6 * 2}, gpu->target(), 3e6), 2);
}

TEST(Floor, RatesTheMatrixUnitsOfEachSkuOrNotAtAll) {
  const auto floor_on = [](const char* sku) {
    return tuner::floor_microseconds({3e6, 148e7}, runtime::parse_sku(sku), 3e6);
  };
  EXPECT_DOUBLE_EQ(floor_on("sm_90a-78"), 10) << "an H20";
  EXPECT_DOUBLE_EQ(floor_on("sm_90a-60"), 1) << "only the bytes count";
}

TEST_F(Inputs, AnExpertMapKeepsOnlyTheLocalShareOfTheSlots) {
  const Sampled sampled(device_, make_case(Kernel::from_source(moe_source({.expert_map = true})),
                                           {"F=bf16", "T=64", "G=8", "E=2", "S=2", "H=8", "I=8"}));
  EXPECT_THAT(sampled.values(kExpert), AllOf(Each(Lt(8)), ::testing::Contains(7)));
  EXPECT_THAT(sampled.values(kExpert + 1), ::testing::ElementsAre(0, 1, -1, -1, -1, -1, -1, -1));
}

}  // namespace
}  // namespace isobit::testing
