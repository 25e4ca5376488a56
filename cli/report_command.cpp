// isobit report: the dashboard.

#include "output_path.h"
#include "support/files.h"
#include "support/text.h"
#include "threshold_option.h"

namespace isobit::cli {
namespace {

ExitStatus run_report(const Arguments& arguments) {
  const std::string out = arguments.has("--out") ? arguments.text("--out") : "report.html";
  // `isobit report -o runs/*.json` would otherwise replace the first run.
  if (lowercase(out).ends_with(".json")) {
    fail(ErrorKind::Argument, "--out is {}, which looks like a run; name an .html file", out);
  }
  check_output_path(arguments);
  write_file(out, report_html(arguments.list("RUNS"), compare_options(arguments)));
  fmt::print(stderr, "Wrote {}\n", out);
  return kFine;
}

const Registration kReport({"report",
                            "Write a self-contained HTML dashboard of many runs",
                            {{"RUNS", "FILE", "JSON files, or folders of them", Option::OneOrMore},
                             {"--out", "FILE", "Where to write it (default report.html)"},
                             threshold_option()},
                            run_report});

}  // namespace
}  // namespace isobit::cli
