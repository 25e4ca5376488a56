// isobit compare: the regression gate.

#include "threshold_option.h"

namespace isobit::cli {
namespace {

ExitStatus run_compare(const Arguments& arguments) {
  const Comparison comparison =
      compare_runs(arguments.text("OLD"), arguments.text("NEW"), compare_options(arguments));
  fmt::print("{}", arguments.has("--json") ? to_json(comparison) : to_markdown(comparison));
  return comparison.regressed() ? kMismatch : kFine;
}

const Registration kCompare({"compare",
                             "Compare two runs, and fail on a slowdown or on changed bits",
                             {{"OLD", "FILE", "The baseline's JSON", Option::Required},
                              {"NEW", "FILE", "The JSON of the run to judge", Option::Required},
                              threshold_option(),
                              json_option()},
                             run_compare});

}  // namespace
}  // namespace isobit::cli
