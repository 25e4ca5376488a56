#include "language/limits.h"

#include "support/error.h"

namespace isobit::language {

void refuse_past_limit(const Program& program, Span span, int limit, std::string_view things) {
  fail_at(*program.source, span,
          fmt::format("with its functions and lets inlined, `{}` has more than {} {}", program.name,
                      limit, things),
          "split it into several kernels");
}

}  // namespace isobit::language
