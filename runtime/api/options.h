// What the operations whose options have fields of their own share.
#pragma once

#include "isobit/options.h"

namespace isobit::runtime {

// The options that fields set, and `more`. Throws if `more` names one of the former.
Options joined(Options fields, const Options& more);

}  // namespace isobit::runtime
