#include "isobit/route.h"

#include "runtime/api/options.h"
#include "support/error.h"
#include "templates/templates.h"

namespace isobit {

Kernel route_kernel(const RouteOptions& options) {
  const std::string& scoring = options.scoring;
  const bool scores_alone = scoring == "sigmoid" || scoring == "sqrtsoftplus";
  const bool is_sparsemixer = scoring == "sparsemixer";
  if (!scores_alone && !is_sparsemixer && scoring != "softmax") {
    fail(ErrorKind::Argument,
         "scoring must be softmax, sigmoid, sqrtsoftplus or sparsemixer, not '{}'", scoring);
  }
  const Options fields{{"score", scores_alone ? scoring : "sigmoid"},
                       {"sparsemixer", is_sparsemixer},
                       {"scale", options.scale},
                       {"bias", options.has_bias ? OptionValue("B") : 0.0}};
  const std::string text =
      with_options(*templates::kernel_source("route"), runtime::joined(fields, options.more));
  return Kernel::from_source(text).with_bindings({{{"K", options.top_k},
                                                   {"SIGMOID", scores_alone},
                                                   {"BIASED", options.has_bias},
                                                   {"RENORMALIZE", options.renormalize},
                                                   {"G", options.groups},
                                                   {"TOP_G", options.top_groups}}});
}

}  // namespace isobit
