// Checks a command's --out before minutes of work.
#pragma once

#include "command.h"
#include "support/formats.h"

namespace isobit::cli {

// Refuses a path that can't be written, the command's own input, and a file from a newer isobit.
// A command that writes one of isobit's formats may replace only a file of that format, and the
// others no file of any.
void check_output_path(const Arguments& arguments, std::optional<StoredFormat> written = {});

}  // namespace isobit::cli
