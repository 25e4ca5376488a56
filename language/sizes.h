// The size expressions of a signature: their values, and the sizes that give them a value.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "isobit/signature.h"
#include "isobit/tensor.h"
#include "language/syntax.h"

namespace isobit::language {

// Whether this node, whatever its operands, may be part of a shape.
bool is_size_operation(const Expr& expr);

// "2*D", "(H + 127)/128". It leaves out `dyn`.
std::string size_text(const Expr& size);
// "[8, 4096]"
std::string shape_text(std::span<const int64_t> shape);

// slope * unknown + offset
struct Line {
  int64_t slope = 0;
  int64_t offset = 0;
};

// `size` as a function of `unknown`. Nothing if it is no line, or has another unbound name.
// Throws ErrorKind::Argument, naming `kernel`, if it overflows or divides by zero.
std::optional<Line> evaluate_size(std::string_view kernel, const Expr& size,
                                  const Bindings& bindings, std::string_view unknown = {});

// The rest throw ErrorKind::Argument.

// Refuses a name that the kernel doesn't have, or a value that it can't take.
void check_bindings(const Signature& signature, const Bindings& bindings);

void check_size(std::string_view kernel, std::string_view name, int64_t value);
// Every type and static size must have a value. An index tensor without one becomes i64.
void complete_statics(const Signature& signature, Bindings& bindings);
// Each size must be in range, and the tensor's bytes countable.
void check_shape(std::string_view kernel, std::string_view tensor, std::span<const int64_t> shape);

[[noreturn]] void fail_unbound(std::string_view kernel, std::string_view name, bool is_type);
[[noreturn]] void fail_requirement(std::string_view kernel, std::string_view requirement,
                                   const Bindings& bindings);

}  // namespace isobit::language
