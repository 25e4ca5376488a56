// Checks a kernel under given types and static sizes, and yields its core IR.
#include <fmt/format.h>

#include <algorithm>

#include "language/bounds.h"
#include "language/definition.h"
#include "language/encodings.h"
#include "language/lexer.h"
#include "language/lowering.h"
#include "language/sizes.h"
#include "language/unparse.h"

namespace isobit::language {
namespace {

// The types and the static sizes, all of them.
Bindings static_part(const Signature& signature, Bindings bindings) {
  for (const std::string& name : signature.dyn_sizes) bindings.sizes.erase(name);
  check_bindings(signature, bindings);
  complete_statics(signature, bindings);
  return bindings;
}

void require(Program& program, NodeId condition, std::string text, const Bindings& bindings) {
  const auto known = program.constant(condition);
  if (known == 0) fail_requirement(program.name, text, bindings);
  if (!known) program.requirements.push_back({condition, std::move(text)});
}

Tensor declare_tensor(const ParameterSyntax& parameter, const CodeType* codes,
                      const Bindings& bindings, Lowering& lowering, Program& program) {
  Tensor tensor{.name = parameter.name.text, .role = parameter.role};
  tensor.is_index = parameter.type.text == "index";
  const auto fixed = codes != nullptr ? codes->value : dtype_named(parameter.type.text);
  tensor.dtype =
      fixed ? *fixed : bindings.dtypes.at(tensor.is_index ? tensor.name : parameter.type.text);

  std::vector<int64_t> static_shape;
  for (const Expr& axis : parameter.shape()) {
    const auto line = evaluate_size(program.name, axis, bindings);
    static_shape.push_back(line ? line->offset : 1);
    const NodeId extent = tensor.shape.emplace_back(lowering.extent(axis));
    if (is_plainly_nonnegative(program, extent)) continue;
    require(program, program.apply(Op::LessEqual, {program.integer(0), extent}),
            size_text(axis) + " >= 0", bindings);
  }
  check_shape(program.name, tensor.name, static_shape);
  return tensor;
}

// Gives the program the tensor as its text sees it, and `arguments` what a call passes for it.
void add_parameter(const KernelSyntax& kernel, const ParameterSyntax& parameter,
                   const Bindings& bindings, Lowering& lowering, Program& program,
                   std::vector<Tensor>& arguments) {
  Tensor tensor =
      declare_tensor(parameter, code_type_of(kernel, parameter), bindings, lowering, program);
  tensor.encoding = encoding_of(kernel, parameter);
  lowering.add_tensor(tensor);
  if (tensor.encoding == Encoding::Plain) return arguments.push_back(std::move(tensor));
  const auto add_argument = [&](Encoding encoding) {
    const ParameterSyntax& argument = kernel.arguments[arguments.size()];
    arguments.push_back(declare_tensor(argument, nullptr, bindings, lowering, program));
    arguments.back().encoding = encoding;
  };
  add_argument(tensor.encoding);
  if (tensor.encoding != Encoding::PackedBf16) return;
  if (tensor.dtype != DType::BF16) {
    fail_at(*program.source, parameter.name.span,
            fmt::format("`{}` can't be packed, as it is {}", tensor.name, name_of(tensor.dtype)),
            "only tensors of bf16, e2m1 and u4 can");
  }
  for (const Encoding encoding : {Encoding::Headers, Encoding::Escapes}) {
    add_argument(encoding);
    lowering.add_tensor(arguments.back());
  }
}

}  // namespace

Program specialize(const Definition& kernel, const Bindings& bindings) {
  const KernelSyntax& syntax = *kernel.syntax;
  const Bindings statics = static_part(kernel.signature, bindings);
  Program program;
  program.name = kernel.signature.name;
  program.source = kernel.source;
  program.dyn_sizes = kernel.signature.dyn_sizes;

  Selections selections(program);
  Lowering lowering(syntax, statics, program, selections);
  std::vector<Tensor> arguments;
  Signature declared = kernel.signature;
  for (const ParameterSyntax& parameter : syntax.parameters) {
    std::ranges::transform(parameter.shape(), declared.parameters[arguments.size()].axes.begin(),
                           size_text);
    add_parameter(syntax, parameter, statics, lowering, program, arguments);
  }
  for (const Expr& condition : syntax.requirements) {
    require(program, lowering.requirement(condition),
            syntax.is_as_written ? text_of(*kernel.source, condition.span) : unparse(condition),
            statics);
  }
  for (const LetSyntax& let : syntax.lets) lowering.add_let(let);
  for (const StoreSyntax& store : syntax.stores) lowering.add_store(store);
  prove_bounds(program, declared);
  selections.shorten();
  decode_loads(program, std::move(arguments));
  return program;
}

}  // namespace isobit::language
