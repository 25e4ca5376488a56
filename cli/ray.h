// isobit tune --ray: describes the sweep to the Python package, which runs it on a Ray cluster.
#pragma once

#include "command.h"

namespace isobit::cli {

[[noreturn]] void tune_on_ray(const Arguments& arguments);

}  // namespace isobit::cli
