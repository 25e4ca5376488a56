#include "language/limits.h"

#include "support/error.h"

namespace isobit::language {

void check_count(const Source& source, size_t count, size_t limit, Span span,
                 std::string_view things) {
  if (count <= limit) return;
  fail_at(source, span, fmt::format("{} {} are too many", count, things),
          fmt::format("the limit is {}", limit));
}

void refuse_past_limit(const Program& program, Span span, int limit, std::string_view things) {
  refuse_past_limit(*program.source, program.name, span, limit, things);
}

void refuse_past_limit(const Source& source, std::string_view kernel, Span span, int limit,
                       std::string_view things) {
  fail_at(source, span,
          fmt::format("with its functions and lets inlined, `{}` has more than {} {}", kernel,
                      limit, things),
          "split it into several kernels");
}

}  // namespace isobit::language
