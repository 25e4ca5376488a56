// The probe of matrix units, on emulated GPUs that follow their model and that don't.
#include "isobit/selftest.h"

#include <gmock/gmock.h>

#include <set>

#include "support/error.h"
#include "tests/common/scratch.h"
#include "tests/emulator/emulated_device.h"
#include "tuner/checking/unit_probe.h"
#include "tuner/search/tasks.h"

namespace isobit::testing {
namespace {

using namespace ::testing;

std::vector<std::string> fitting_models(const UnitProbe& probe) {
  std::vector<std::string> names;
  for (const ModelFit& fit : probe.fits) {
    if (fit.differing == 0) names.push_back(fit.model);
  }
  return names;
}

TEST(UnitProbe, TellsTheModelsApart) {
  const auto fitting = [](std::string_view target) {
    const UnitProbe probe = tuner::probe_unit(*emulated_device(target));
    EXPECT_TRUE(probe.agrees());
    return fitting_models(probe);
  };
  EXPECT_THAT(fitting("sm_80"), ElementsAre("ampere"));
  EXPECT_THAT(fitting("sm_100"), ElementsAre("blackwell"));
  EXPECT_THAT(fitting("gfx942"), ElementsAre("cdna3"));
  EXPECT_THAT(fitting_models(probe_matrix_unit({})), ElementsAre("portable"));
}

TEST(UnitProbe, NamesTheModelThatADeviceReallyFollows) {
  const UnitProbe probe = tuner::probe_unit(*emulated_device("gfx942", 4, 1, MatrixUnit::Cdna2));
  EXPECT_FALSE(probe.agrees());
  EXPECT_TRUE(probe.exact_sums_agree);
  EXPECT_THAT(fitting_models(probe), ElementsAre("cdna2"));
}

TEST(UnitProbe, KeepsTheTunerFromBlamingItsCandidates) {
  const ScratchFolder folder;
  const ScopedVariable cache("ISOBIT_CACHE_DIR", folder.path());
  const auto device = emulated_device("gfx942", 4, 1, MatrixUnit::Cdna2);
  const Kernel kernel = Kernel::from_source(
      "kernel product(a: bf16[8, 64], b: bf16[16, 64]) -> (c: f32[8, 16]) {"
      "  c[m, n] = dot(k: a[m, k], b[n, k]) }");
  tuner::Workbench workbench(*device);
  const tuner::Subject subject = tuner::subject_of(Case{kernel}, device->target());
  EXPECT_THAT([&] { tuner::perform(Task::Tune, subject, {}, workbench); },
              ThrowsMessage<Error>(HasSubstr("doesn't round as isobit's cdna3 model does")));
}

TEST(Selftest, PassesOnTheHostWithEveryShippedKernel) {
  const Workload workload = selftest_workload();
  std::set<std::string> names;
  for (const Case& item : workload) names.insert(item.kernel.signature().name);
  EXPECT_THAT(names, UnorderedElementsAreArray(Kernel::shipped_names()));
  for (const Result& result : run_sweep(workload, {.devices = {DeviceId{}}})) {
    EXPECT_EQ(result.error, "") << result.name;
    EXPECT_GT(result.bits_compared, 0) << result.name;
    EXPECT_FALSE(result.has_fault()) << result.name;
  }
}

}  // namespace
}  // namespace isobit::testing
