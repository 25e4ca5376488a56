// A stage's form for a matrix unit, or else the error that says why it has none.
#pragma once

#include <memory>

#include "codegen/plan.h"
#include "support/error.h"

namespace isobit::codegen {

template <typename Form>
const Form& form_of_stage(const Plan& plan, int index, std::shared_ptr<const Form> Stage::* form) {
  const Stage& stage = plan.stages[index];
  if (!(stage.*form)) {
    fail_at(*plan.program.source, stage.refusal.span, "on a matrix unit, " + stage.refusal.cause,
            stage.refusal.remedy + ", or write it as a sum of products");
  }
  return *(stage.*form);
}

}  // namespace isobit::codegen
