// The option that `compare` and `report` share.
#pragma once

#include <charconv>

#include "command.h"
#include "isobit/dashboard.h"
#include "support/error.h"

namespace isobit::cli {

inline Option threshold_option() {
  return {"--threshold", "PERCENT",
          fmt::format("Ignore changes of time below this, whatever the noise (default {:g})",
                      CompareOptions().threshold * 100)};
}

inline CompareOptions compare_options(const Arguments& arguments) {
  if (!arguments.has("--threshold")) return {};
  const std::string text = arguments.text("--threshold");
  const char* end = text.data() + text.size() - (text.ends_with('%') ? 1 : 0);
  double percent = -1;
  if (std::from_chars(text.data(), end, percent).ptr != end || !(percent >= 0 && percent <= 1000)) {
    fail(ErrorKind::Argument, "--threshold is '{}', but should be a percentage from 0 to 1000",
         text);
  }
  return {.threshold = percent / 100};
}

}  // namespace isobit::cli
