// The emulator is only worth its green tests if it catches faults. Each kernel here runs right, and
// then with one mistake of the kind that a GPU mostly forgives.
#include <gmock/gmock.h>

#include <array>
#include <csignal>

#include "support/error.h"
#include "tests/emulator/emulated_device.h"

namespace isobit::testing {
namespace {

using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;

constexpr int kThreads = 128;
constexpr int kRight = 7;

// Each leaves kRight in out[thread], unless `wrong` is set.
constexpr std::string_view kKernels = R"(
#include "intrinsics/hopper.cuh"

struct Shared {
  Piece pieces[1024];
  int values[128];
  Barrier barrier;
};

#define EARLY_KERNEL(name, prologue)                                                        \
  void name##_body(Shared&, int*, int, bool);                                               \
  extern "C" void name(const u64* arguments, const void*) {                                 \
    prologue;                                                                               \
    name##_body(shared_memory<Shared>(), (int*)arguments[0], thread_index(), arguments[1]); \
  }                                                                                         \
  void name##_body(Shared& shared, int* out, int thread, bool wrong)
#define KERNEL(name) EARLY_KERNEL(name, wait_for_predecessor())

const Piece kSevens = {{7, 7, 7, 7}};

KERNEL(missing_barrier) {
  shared.values[thread] = 7;
  if (!wrong) block_barrier();
  out[thread] = shared.values[127 - thread];
}

KERNEL(early_read_of_copy) {
  copy_async(&shared.pieces[thread], (const u16*)&kSevens, 16);
  commit_copies();
  wrong ? wait_for_copies<1>() : wait_for_copies<0>();
  out[thread] = shared.pieces[thread].words[0];
  wait_for_copies<0>();
}

KERNEL(lost_arrival) {
  if (thread == 0) init_barrier(&shared.barrier, 128);
  block_barrier();
  if (!wrong || thread != 5) arrive(&shared.barrier);
  wait_for_phase(&shared.barrier, 0);
  out[thread] = 7;
}

KERNEL(divergent_shuffle) { out[thread] = wrong && thread == 3 ? lanes_where(true) : shuffle(7, 0); }

KERNEL(misaligned_piece) {
  shared.values[thread] = ((const Piece*)(out + wrong))->words[0];
  out[thread] = 7;
}

KERNEL(overwritten_operand) {
  for (int i = thread; i < 1024; i += 128) shared.pieces[i] = {};
  block_barrier();
  float sums[4] = {7, 7, 7, 7};
  const u64 operand = describe_operand(shared.pieces);
  begin_multiplies();
  multiply_async<Format::F16, 8>(sums, operand, operand, true);
  commit_multiplies();
  if (!wrong) wait_for_multiplies<0>();
  block_barrier();
  shared.pieces[thread] = kSevens;
  wait_for_multiplies<0>();
  out[thread] = sums[0];
}

KERNEL(overwritten_registers) {
  for (int i = thread; i < 1024; i += 128) shared.pieces[i] = {};
  block_barrier();
  float sums[4] = {7, 7, 7, 7};
  u32 operand[4] = {};
  begin_multiplies();
  multiply_async<Format::F16, 8>(sums, operand, describe_operand(shared.pieces), true);
  commit_multiplies();
  if (!wrong) wait_for_multiplies<0>();
  operand[2] = 1;
  wait_for_multiplies<0>();
  out[thread] = sums[0];
}

KERNEL(clear) { out[thread] = 0; }
KERNEL(fill) { out[thread] = 7; }
KERNEL(idle) {}
EARLY_KERNEL(early_read_of_memory, ) {
  if (!wrong) wait_for_predecessor();
  const int value = out[thread];
  wait_for_predecessor();
  out[thread] = value;
}

KERNEL(overrun) { out[thread + wrong] = 7; }
)";

class Emulator : public ::testing::Test {
 protected:
  std::vector<int> run(const std::string& kernel, bool wrong = false, bool releases_first = false) {
    const codegen::Step step{.unit = {.symbol = kernel},
                             .threads = kThreads,
                             .shared_bytes = 20000,
                             .releases_first = releases_first};
    const auto function =
        device_->load({codegen::Code::EmulatedSource, std::string(kKernels)}, step);
    const std::array<uint64_t, 2> arguments{reinterpret_cast<uint64_t>(out_.data()), wrong};
    device_->launch({*function, step, 1, arguments}, nullptr);
    const auto* values = reinterpret_cast<const int*>(out_.data());
    return {values, values + kThreads};
  }

  void expect_wrong_result(const std::string& kernel) {
    EXPECT_THAT(run(kernel), Each(kRight));
    EXPECT_THAT(run(kernel, true), Not(Each(kRight)));
  }

  void expect_fault(const std::string& kernel, const std::string& message) {
    EXPECT_THAT([&] { run(kernel, true); }, ThrowsMessage<Error>(HasSubstr(message)));
    EXPECT_THAT(run(kernel), Each(kRight));
  }

 private:
  std::unique_ptr<runtime::Device> device_ = emulated_device("sm_90a");
  runtime::Buffer out_{*device_, kThreads * sizeof(int)};
};

TEST_F(Emulator, ShowsAMissingBarrier) { expect_wrong_result("missing_barrier"); }
TEST_F(Emulator, LandsCopiesLate) { expect_wrong_result("early_read_of_copy"); }
TEST_F(Emulator, ReportsADeadlock) { expect_fault("lost_arrival", "0 to 127: an mbarrier"); }
TEST_F(Emulator, ReportsADivergentWave) { expect_fault("divergent_shuffle", "others of its wave"); }
TEST_F(Emulator, ReportsMisalignment) { expect_fault("misaligned_piece", "misaligned"); }

TEST_F(Emulator, ReportsAWriteUnderAWgmma) {
  expect_fault("overwritten_operand", "shared memory changed under a wgmma");
  expect_fault("overwritten_registers", "registers changed under a wgmma");
}

TEST_F(Emulator, StartsALaunchBeforeTheLastHasEnded) {
  for (const bool wrong : {false, true}) {
    run("clear");
    run("fill");
    EXPECT_THAT(run("early_read_of_memory", wrong), Each(wrong ? 0 : kRight));
  }
}

TEST_F(Emulator, OverlapsThreeLaunchesIfTheSecondReleasesFirst) {
  for (const bool releases_first : {false, true}) {
    run("clear");
    run("fill");
    run("idle", false, releases_first);
    EXPECT_THAT(run("early_read_of_memory", true), Each(releases_first ? 0 : kRight));
  }
}

TEST_F(Emulator, GuardsTheEndOfAnAllocation) {
  EXPECT_THAT(run("overrun"), Each(kRight));
  // ASan would turn the signal into an exit status.
  EXPECT_EXIT((std::signal(SIGSEGV, SIG_DFL), run("overrun", true)),
              ::testing::KilledBySignal(SIGSEGV), "");
}

}  // namespace
}  // namespace isobit::testing
