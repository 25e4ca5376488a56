#include "language/encodings.h"

#include <fmt/format.h>

#include <algorithm>

namespace isobit::language {
namespace {

Expr size_of_parts(std::string_view op, const Expr& a, const Expr& b) {
  return {.kind = Expr::Binary,
          .text = std::string(op),
          .span = a.span,
          .operands = {a, b},
          .depth = std::max(a.depth, b.depth) + 1};
}

Expr size_literal(int value, Span span) {
  return {Expr::Integer, std::to_string(value), span, {}, value};
}

Expr runs_in(const Expr& size, int length) {
  return size_of_parts("/", size_of_parts("+", size, size_literal(length - 1, size.span)),
                       size_literal(length, size.span));
}

}  // namespace

const CodeType* code_type_named(std::string_view name) {
  const auto* found = std::ranges::find(kCodeTypes, name, &CodeType::name);
  return found == std::end(kCodeTypes) ? nullptr : found;
}

const CodeType* code_type_of(const KernelSyntax& kernel, const ParameterSyntax& parameter) {
  const std::string& name = parameter.type.text;
  const bool is_generic = std::ranges::count(kernel.generics, name, &Identifier::text) > 0;
  return is_generic ? nullptr : code_type_named(name);
}

Encoding encoding_of(const KernelSyntax& kernel, const ParameterSyntax& parameter) {
  const CodeType* type = code_type_of(kernel, parameter);
  if (type == nullptr) return parameter.is_packed ? Encoding::PackedBf16 : Encoding::Plain;
  return parameter.is_packed ? type->packed.value_or(type->plain) : type->plain;
}

std::vector<ParameterSyntax> arguments_for(const Source& source, const KernelSyntax& kernel,
                                           const ParameterSyntax& parameter) {
  const Encoding encoding = encoding_of(kernel, parameter);
  if (encoding == Encoding::Plain) return {parameter};
  const std::string& name = parameter.name.text;
  const std::string& type = parameter.type.text;
  const Span span = parameter.name.span;
  if (parameter.role != Role::Input) {
    fail_at(source, span,
            fmt::format("`{}` is {}, so it can only be read", name,
                        parameter.is_packed ? "packed" : type),
            "make it an input; to write codes, compute their bytes in a tensor of u8");
  }
  const CodeType* codes = code_type_of(kernel, parameter);
  const bool can_pack =
      codes != nullptr ? codes->packed.has_value()
                       : type != "index" && dtype_named(type).value_or(DType::BF16) == DType::BF16;
  if (parameter.is_packed && !can_pack) {
    fail_at(source, span, fmt::format("`{}` can't be packed, as it is {}", name, type),
            "only tensors of bf16, e2m1 and u4 can");
  }
  const size_t least = parameter.is_packed ? 2 : encoding == Encoding::E8m0 ? 0 : 1;
  const std::vector<Expr>& shape = parameter.shape();
  if (shape.size() < least) {
    fail_at(
        source, span,
        fmt::format("`{}` has too few axes to be {}", name, parameter.is_packed ? "packed" : type),
        fmt::format("give it {} or more", least));
  }

  ParameterSyntax stored{.name = parameter.name, .type = parameter.type};
  stored.type.text = parameter.is_packed ? "u32" : "u8";
  if (encoding == Encoding::E8m0) return {stored};
  const auto with_last = [&](Expr size) {
    ParameterSyntax result = stored;
    result.type.operands.back() = std::move(size);
    return result;
  };
  if (!parameter.is_packed) return {with_last(runs_in(shape.back(), 2))};
  // The runs come before the lines, so that the same run of neighbouring lines lies together.
  const Expr& lines = shape.end()[-2];
  const auto by_runs = [&](int length, Expr words) {
    ParameterSyntax result = with_last(std::move(words));
    result.type.operands.end()[-2] = runs_in(shape.back(), length);
    return result;
  };
  const auto in_words = [&](int words) {
    return by_runs(kPackedRun, size_of_parts("*", size_literal(words, span), lines));
  };
  if (encoding != Encoding::PackedBf16) return {in_words(kPackedRun / 8)};

  ParameterSyntax headers = by_runs(kHeaderRun, lines);
  headers.name.text += ".headers";
  // One run in 128 may escape.
  ParameterSyntax escapes = with_last(size_literal(kHeaderRun / 8, span));
  escapes.name.text += ".escapes";
  Expr& room = escapes.type.operands.end()[-2];
  room = runs_in(size_of_parts("*", room, headers.shape().end()[-2]), 128);
  return {in_words(kLosslessRun), headers, escapes};
}

}  // namespace isobit::language
