// A model's config.json, as far as the checked cases of its plan.

#include "isobit/tuning.h"
#include "tests/fuzz/harness.h"

namespace isobit::testing {

void fuzz(std::string_view input) {
  validate(plan_model(saved_as("config.json", input), {.settings = {"T=3"}}).workload);
}

}  // namespace isobit::testing
