#include "language/digest.h"

#include <map>
#include <span>
#include <vector>

#include "language/lexer.h"
#include "language/unparse.h"
#include "support/hash.h"

namespace isobit::language {
namespace {

// By their keyword and name.
using Definitions = std::map<std::pair<std::string_view, std::string_view>, std::span<const Token>>;

Definitions split_definitions(std::span<const Token> tokens) {
  Definitions definitions;
  size_t start = 0;
  for (size_t i = 1; i < tokens.size(); ++i) {
    if (tokens[i].text != "fn" && tokens[i].text != "kernel" && tokens[i].kind != Token::End) {
      continue;
    }
    definitions[{tokens[start].text, tokens[start + 1].text}] = tokens.subspan(start, i - start);
    start = i;
  }
  return definitions;
}

}  // namespace

std::string digest_of(const Definition& kernel) {
  const Source source{kernel.source->origin, unparse(kernel)};
  const std::vector<Token> tokens = tokenize(source);
  Definitions unused = split_definitions(tokens);
  std::vector used{unused.at({"kernel", kernel.signature.name})};
  std::string text;
  for (size_t next = 0; next < used.size(); ++next) {
    const std::span<const Token> definition = used[next];
    for (size_t i = 0; i < definition.size(); ++i) {
      text.append(definition[i].text).append(" ");
      // The first two tokens are the definition's own keyword and name.
      if (i <= 2 || definition[i].text != "(") continue;
      if (auto called = unused.extract({"fn", definition[i - 1].text})) {
        used.push_back(called.mapped());
      }
    }
  }
  return hash_bytes(text).substr(0, 8);
}

}  // namespace isobit::language
