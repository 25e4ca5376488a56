#include "language/sizes.h"

#include <algorithm>

#include "language/fold.h"
#include "language/limits.h"
#include "language/spelling.h"
#include "support/error.h"

namespace isobit::language {
namespace {

// Eight bytes each must still be countable in an int64_t.
constexpr int64_t kMaxElements = int64_t{1} << 59;

bool is_sum(const Expr& expr) { return expr.text == "+" || expr.text == "-"; }

std::string bracketed(const Expr& size, bool brackets) {
  return brackets ? "(" + size_text(size) + ")" : size_text(size);
}

class Evaluator {
 public:
  Evaluator(std::string_view kernel, const Expr& whole) : kernel_(kernel), whole_(whole) {}

  std::optional<Line> combine(std::string_view op, Line a, Line b) const {
    if (op == "+") return Line{add(a.slope, b.slope), add(a.offset, b.offset)};
    if (op == "-") return combine("+", a, {multiply(b.slope, -1), multiply(b.offset, -1)});
    if (op == "*" && (a.slope == 0 || b.slope == 0)) {
      return Line{add(multiply(a.slope, b.offset), multiply(a.offset, b.slope)),
                  multiply(a.offset, b.offset)};
    }
    if (op == "/" && b.slope == 0 && b.offset > 0 && a.slope % b.offset == 0) {
      return Line{a.slope / b.offset, apply_integer(Op::Div, a.offset, b.offset)};
    }
    if (a.slope != 0 || b.slope != 0) return std::nullopt;
    if (op == "min") return Line{0, std::min(a.offset, b.offset)};
    if (op == "max") return Line{0, std::max(a.offset, b.offset)};
    if (b.offset == 0) refuse("divides by zero");
    return Line{0, apply_integer(op == "/" ? Op::Div : Op::Mod, a.offset, b.offset)};
  }

 private:
  [[noreturn]] void refuse(std::string_view fault) const {
    fail(ErrorKind::Argument, "{}: the size {} {}", kernel_, size_text(whole_), fault);
  }

  int64_t add(int64_t a, int64_t b) const {
    if (__builtin_add_overflow(a, b, &a)) refuse("overflows 64 bits");
    return a;
  }

  int64_t multiply(int64_t a, int64_t b) const {
    if (__builtin_mul_overflow(a, b, &a)) refuse("overflows 64 bits");
    return a;
  }

  std::string_view kernel_;
  const Expr& whole_;
};

std::optional<Line> evaluate(const Evaluator& evaluator, const Expr& size, const Bindings& bindings,
                             std::string_view unknown) {
  if (size.kind == Expr::Integer) return Line{0, size.value};
  if (size.kind == Expr::Name) {
    if (size.text == unknown) return Line{1, 0};
    const auto found = bindings.sizes.find(size.text);
    return found == bindings.sizes.end() ? std::nullopt : std::optional(Line{0, found->second});
  }
  const auto a = evaluate(evaluator, size.operands[0], bindings, unknown);
  const auto b = evaluate(evaluator, size.operands[1], bindings, unknown);
  return a && b ? evaluator.combine(size.text, *a, *b) : std::nullopt;
}

using NameList = std::vector<std::string_view>;

bool contains(const NameList& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

void check_name(std::string_view kernel, std::string_view name, std::string_view kind,
                const NameList& known, const NameList& of_other_kind) {
  if (contains(known, name)) return;
  if (contains(of_other_kind, name)) {
    fail(ErrorKind::Argument, "{}: {} is not a {}; give it {}", kernel, name, kind,
         kind == "size" ? "a dtype, such as bf16" : "a whole number");
  }
  std::string all;
  for (const std::string_view other : known) all.append(all.empty() ? "" : ", ").append(other);
  fail(ErrorKind::Argument, "{} has no {} named {}; {}", kernel, kind, name,
       suggest(name.substr(0, kMaxNameLength), known, "it has " + (all.empty() ? "none" : all)));
}

}  // namespace

bool is_size_operation(const Expr& expr) {
  switch (expr.kind) {
    case Expr::Integer:
    case Expr::Name:
      return true;
    case Expr::Binary:
      return is_sum(expr) || expr.text == "*" || expr.text == "/" || expr.text == "%";
    case Expr::Call:
      return (expr.text == "min" || expr.text == "max") && expr.operands.size() == 2;
    default:
      return false;
  }
}

std::string size_text(const Expr& size) {
  if (size.kind == Expr::Integer) return std::to_string(size.value);
  if (size.kind == Expr::Name) return size.text;
  const Expr& a = size.operands[0];
  const Expr& b = size.operands[1];
  if (size.kind == Expr::Call)
    return fmt::format("{}({}, {})", size.text, size_text(a), size_text(b));
  if (is_sum(size))
    return fmt::format("{} {} {}", size_text(a), size.text, bracketed(b, is_sum(b)));
  return bracketed(a, is_sum(a)) + size.text + bracketed(b, b.kind == Expr::Binary);
}

std::optional<Line> evaluate_size(std::string_view kernel, const Expr& size,
                                  const Bindings& bindings, std::string_view unknown) {
  return evaluate(Evaluator(kernel, size), size, bindings, unknown);
}

void check_bindings(const Signature& signature, const Bindings& bindings) {
  NameList sizes(signature.static_sizes.begin(), signature.static_sizes.end());
  sizes.insert(sizes.end(), signature.dyn_sizes.begin(), signature.dyn_sizes.end());
  NameList index_tensors;
  for (const Parameter& parameter : signature.parameters) {
    if (parameter.type == "index") index_tensors.push_back(parameter.name);
  }
  NameList types(signature.type_parameters.begin(), signature.type_parameters.end());
  types.insert(types.end(), index_tensors.begin(), index_tensors.end());

  for (const auto& [name, value] : bindings.sizes) {
    check_name(signature.name, name, "size", sizes, types);
    check_size(signature.name, name, value);
  }
  for (const auto& [name, dtype] : bindings.dtypes) {
    check_name(signature.name, name, "type", types, sizes);
    if (!contains(index_tensors, name) || dtype == DType::I32 || dtype == DType::I64) continue;
    fail(ErrorKind::Argument, "{}: {} is {}, but an index tensor must be i32 or i64",
         signature.name, name, name_of(dtype));
  }
}

void check_size(std::string_view kernel, std::string_view name, int64_t value) {
  if (value >= 0 && value <= kMaxSize) return;
  fail(ErrorKind::Argument, "{}: {} = {}, but a size must be from 0 to 2^40", kernel, name, value);
}

void complete_statics(const Signature& signature, Bindings& bindings) {
  for (const std::string& name : signature.type_parameters) {
    if (!bindings.dtypes.contains(name)) fail_unbound(signature.name, name, true);
  }
  for (const std::string& name : signature.static_sizes) {
    if (!bindings.sizes.contains(name)) fail_unbound(signature.name, name, false);
  }
  for (const Parameter& parameter : signature.parameters) {
    if (parameter.type == "index") bindings.dtypes.emplace(parameter.name, DType::I64);
  }
}

void check_shape(std::string_view kernel, std::string_view tensor, std::span<const int64_t> shape) {
  int64_t elements = 1;
  for (const int64_t size : shape) {
    if (size < 0 || size > kMaxSize) {
      fail(ErrorKind::Argument, "{}: {} would be {}, but a size must be from 0 to 2^40", kernel,
           tensor, shape_text(shape));
    }
    if (__builtin_mul_overflow(elements, std::max<int64_t>(size, 1), &elements) ||
        elements > kMaxElements) {
      fail(ErrorKind::Argument, "{}: {} would be {}, which overflows the limit of 2^59 elements",
           kernel, tensor, shape_text(shape));
    }
  }
}

void fail_unbound(std::string_view kernel, std::string_view name, bool is_type) {
  fail(ErrorKind::Argument, "{}: nothing gives the {} {} a value; set it, as in {}={}", kernel,
       is_type ? "type" : "size", name, name, is_type ? "bf16" : "1");
}

void fail_requirement(std::string_view kernel, std::string_view requirement,
                      const Bindings& bindings) {
  fail(ErrorKind::Argument, "{} requires {}, but has {}", kernel, requirement,
       to_string(Bindings{bindings.sizes, {}}));
}

std::string shape_text(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

}  // namespace isobit::language
