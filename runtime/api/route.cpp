#include "isobit/route.h"

#include "runtime/api/options.h"
#include "support/error.h"
#include "templates/templates.h"

namespace isobit {

Kernel route_kernel(const RouteOptions& options) {
  const bool is_softmax = options.scoring == "softmax";
  if (!is_softmax && options.scoring != "sigmoid") {
    fail(ErrorKind::Argument, "scoring must be softmax or sigmoid, not '{}'", options.scoring);
  }
  const Options fields{{"scale", options.scale},
                       {"bias", options.has_bias ? OptionValue("B") : 0.0}};
  const std::string text =
      with_options(*templates::kernel_source("route"), runtime::joined(fields, options.more));
  return Kernel::from_source(text).with_bindings({{{"K", options.top_k},
                                                   {"SIGMOID", !is_softmax},
                                                   {"BIASED", options.has_bias},
                                                   {"RENORMALIZE", options.renormalize},
                                                   {"G", options.groups},
                                                   {"TOP_G", options.top_groups}}});
}

}  // namespace isobit
