// isobit list: the shipped kernels.

#include <fmt/core.h>

#include "command.h"
#include "isobit/kernel.h"
#include "listing.h"

namespace isobit::cli {
namespace {

ExitStatus run_list(const Arguments& arguments) {
  Listing kernels{"kernels", {"name", "signature", "summary"}};
  for (const std::string& name : Kernel::shipped_names()) {
    const Signature signature = Kernel::load(name).signature();
    kernels.rows.push_back({name, signature.text, signature.summary});
    if (!arguments.has("--json")) fmt::print("{}\n    {}\n", signature.text, signature.summary);
  }
  if (arguments.has("--json")) print({kernels}, true);
  return kFine;
}

const Registration kList({"list", "List the shipped kernels", {json_option()}, run_list});

}  // namespace
}  // namespace isobit::cli
