// Takes a source through the parser and the resolver.
#include <set>

#include "language/declare.h"
#include "language/definition.h"
#include "language/parser.h"
#include "language/resolve.h"
#include "support/error.h"

namespace isobit::language {
namespace {

std::shared_ptr<const Library> parse_prelude(std::string_view text) {
  const Source source = normalized({"<prelude>", std::string(text)});
  return resolve(source, parse_file(source).functions, nullptr);
}

}  // namespace

std::vector<Definition> parse(Source source, std::string_view prelude) {
  const auto shared = std::make_shared<const Source>(normalized(std::move(source)));
  FileSyntax file = parse_file(*shared);
  const auto library = resolve(*shared, std::move(file.functions), parse_prelude(prelude));
  if (file.kernels.empty()) {
    fail_at(*shared, {}, "there is no kernel in this text",
            "add one, such as kernel copy<F>(x: F[N]) -> (y: F[N]) { y[i] = x[i] }");
  }

  std::vector<Definition> definitions;
  std::set<std::string> names;
  for (KernelSyntax& kernel : file.kernels) {
    if (!names.insert(kernel.name.text).second) {
      fail_at(*shared, kernel.name.span, fmt::format("`{}` is already defined", kernel.name.text),
              "choose another name");
    }
    kernel.library = library;
    Signature signature = declare(*shared, kernel);
    resolve(*shared, signature, kernel);
    definitions.push_back(
        {std::move(signature), shared, std::make_shared<const KernelSyntax>(std::move(kernel))});
  }
  return definitions;
}

}  // namespace isobit::language
