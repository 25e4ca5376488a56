#include "isobit/constants.h"

#include <algorithm>
#include <bit>
#include <span>

#include "language/lexer.h"
#include "language/parser.h"
#include "support/error.h"

namespace isobit {
namespace {

using language::Token;

std::span<const Token> tokens_from(std::span<const Token> tokens, uint32_t offset) {
  const auto is_before = [&](const Token& token) { return token.span.offset < offset; };
  return {std::ranges::find_if_not(tokens, is_before), tokens.end()};
}

// Erases an item of a list, and the comma after it.
void erase_item(std::string& text, const language::Identifier& name,
                std::span<const Token> tokens) {
  auto next = tokens_from(tokens, name.span.offset).begin() + 1;
  if (next->text == ":") next += 2;
  if (next->text == "[") {
    while (next->text != "]") ++next;
    ++next;
  }
  if (next->text == ",") ++next;
  text.erase(name.span.offset, next->span.offset - name.span.offset);
}

std::string let_for(const language::ParameterSyntax& parameter, float value) {
  std::string indices;
  for (size_t axis = 0; axis < parameter.shape.size(); ++axis) {
    indices += fmt::format("{}_axis{}", axis == 0 ? "[" : ", ", axis);
  }
  return fmt::format("\n  let {}{}{} = from_bits({:#x})", parameter.name.text, indices,
                     indices.empty() ? "" : "]", std::bit_cast<uint32_t>(value));
}

}  // namespace

std::string with_constant(std::string_view source, std::string_view input, float value) {
  const language::Source file = language::normalized({"<source>", std::string(source)});
  const std::vector<language::KernelSyntax> kernels = language::parse_file(file).kernels;
  if (kernels.size() != 1) {
    fail(ErrorKind::Argument, "a constant needs a text with one kernel, not {}", kernels.size());
  }
  const language::KernelSyntax& kernel = kernels.front();
  const auto parameter = std::ranges::find_if(kernel.parameters, [&](const auto& each) {
    return each.name.text == input && each.role == Role::Input;
  });
  if (parameter == kernel.parameters.end()) {
    fail(ErrorKind::Argument, "{}: it has no input '{}'", kernel.name.text, input);
  }
  const std::vector<Token> tokens = language::tokenize(file);
  const Token& brace =
      tokens_from(tokens, kernel.declaration.offset + kernel.declaration.length)[0];
  // From back to front, so that the places stay right.
  std::string text = file.text;
  text.insert(brace.span.offset + 1, let_for(*parameter, value));
  erase_item(text, parameter->name, tokens);
  for (const language::Identifier& generic : kernel.generics) {
    const auto mentions =
        std::ranges::count(tokens_from(tokens, generic.span.offset), generic.text, &Token::text);
    if (generic.text == parameter->type.text && mentions == 2) erase_item(text, generic, tokens);
  }
  return text;
}

}  // namespace isobit
