#include "language/declare.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "language/encodings.h"
#include "language/lexer.h"
#include "language/limits.h"
#include "language/sizes.h"
#include "language/spelling.h"
#include "language/unparse.h"
#include "support/error.h"

namespace isobit::language {
namespace {

using Names = std::set<std::string_view>;

// Any name between the angle brackets that is used as a dtype or as a cast is a type.
Names names_used_as_types(const KernelSyntax& kernel) {
  Names names;
  for (const ParameterSyntax& parameter : kernel.parameters) names.insert(parameter.type.text);
  for_each_expression(kernel, [&](const Expr& expr) {
    if (expr.kind == Expr::Call && expr.home == nullptr) names.insert(expr.text);
  });
  return names;
}

class Declarer {
 public:
  Declarer(const Source& source, const KernelSyntax& kernel) : source_(source), kernel_(kernel) {
    const auto note = [&](const auto& name) {
      if (name.is_dyn) dyn_.insert(name.text);
    };
    for (const Identifier& name : kernel.generics) note(name);
    for_each_expression(kernel, note);
  }

  Signature signature() {
    signature_.name = kernel_.name.text;
    signature_.text =
        kernel_.is_as_written ? text_of(source_, kernel_.declaration) : declaration_text(kernel_);
    signature_.summary = kernel_.summary;
    const Names used_as_types = names_used_as_types(kernel_);
    for (const Identifier& name : kernel_.generics) {
      declare_generic(name, used_as_types.contains(name.text));
    }
    for (const ParameterSyntax& parameter : kernel_.parameters) check_type(parameter.type);
    for (const ParameterSyntax& argument : kernel_.arguments) declare_parameter(argument);
    return std::move(signature_);
  }

 private:
  void declare_generic(const Identifier& name, bool is_type) {
    if (dtype_named(name.text) || name.text == "index") {
      fail_at(source_, name.span, fmt::format("`{}` is a dtype", name.text),
              "use it without declaring it");
    }
    if (types_.contains(name.text) || sizes_.contains(name.text)) {
      fail_at(source_, name.span, fmt::format("`{}` is declared twice", name.text), "remove one");
    }
    if (!is_type) return add_size(name.text);
    if (dyn_.contains(name.text)) type_is_no_size(name.text, name.span);
    types_.insert(name.text);
    signature_.type_parameters.push_back(name.text);
  }

  void add_size(const std::string& name) {
    if (!sizes_.insert(name).second) return;
    (dyn_.contains(name) ? signature_.dyn_sizes : signature_.static_sizes).push_back(name);
  }

  [[noreturn]] void type_is_no_size(std::string_view name, Span span) const {
    fail_at(source_, span, fmt::format("`{}` is both a type and a size", name), "rename one");
  }

  void check_type(const Expr& type) const {
    if (type.text == "index" || dtype_named(type.text) || types_.contains(type.text)) return;
    if (code_type_named(type.text) != nullptr) return;
    std::vector<std::string_view> known{"index"};
    for (const CodeType& codes : kCodeTypes) known.push_back(codes.name);
    for (const DTypeInfo& info : kDTypes) known.push_back(info.name);
    for (const Identifier& name : kernel_.generics) known.push_back(name.text);
    const auto spelt = parse_dtype(type.text);
    fail_at(source_, type.span, fmt::format("unknown type `{}`", type.text),
            suggest(spelt ? name_of(*spelt) : type.text, known,
                    fmt::format("use a dtype, or declare it: kernel {}<{}>(...)", kernel_.name.text,
                                type.text)));
  }

  void declare_size(const Expr& name, Role role) {
    if (types_.contains(name.text)) type_is_no_size(name.text, name.span);
    if (role == Role::Output && !sizes_.contains(name.text) && !dyn_.contains(name.text)) {
      fail_at(source_, name.span, fmt::format("no input has the size `{}`", name.text),
              suggest(name.text, {sizes_.begin(), sizes_.end()},
                      fmt::format("to let the caller choose it, declare it: kernel {}<{}>(...)",
                                  kernel_.name.text, name.text)));
    }
    add_size(name.text);
  }

  // Returns whether the axis depends on a dyn size.
  bool declare_axis(const Expr& axis, Role role) {
    bool dynamic = false;
    for_each_part(axis, [&](const Expr& part) {
      if (!is_size_operation(part)) {
        fail_at(source_, part.span, "this can't be part of a shape",
                "build it from sizes and whole numbers with + - * / % min and max");
      }
      if (part.kind != Expr::Name) return;
      declare_size(part, role);
      dynamic = dynamic || dyn_.contains(part.text);
    });
    return dynamic;
  }

  void declare_parameter(const ParameterSyntax& syntax) {
    check_count(source_, syntax.shape().size(), kMaxRank, syntax.name.span, "axes");
    Parameter parameter{syntax.name.text, syntax.role, syntax.type.text};
    for (const Expr& axis : syntax.shape()) {
      parameter.dynamic.push_back(declare_axis(axis, syntax.role));
      parameter.axes.push_back(size_text(axis));
    }
    signature_.parameters.push_back(std::move(parameter));
  }

  const Source& source_;
  const KernelSyntax& kernel_;
  Signature signature_;
  Names dyn_;
  Names types_;
  Names sizes_;
};

}  // namespace

Signature declare(const Source& source, KernelSyntax& kernel) {
  for (const ParameterSyntax& parameter : kernel.parameters) {
    std::ranges::move(arguments_for(source, kernel, parameter),
                      std::back_inserter(kernel.arguments));
  }
  return Declarer(source, kernel).signature();
}

}  // namespace isobit::language
