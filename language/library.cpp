#include "language/library.h"

#include <fmt/format.h>

#include <algorithm>

#include "language/parser.h"
#include "language/resolve.h"
#include "language/spelling.h"
#include "templates/templates.h"

namespace isobit::language {
namespace {

using Shared = std::shared_ptr<const Library>;

// Reads each file once, however often it is imported.
class Reader {
 public:
  Reader() {
    prelude_ = read(normalized({"<prelude>", std::string(templates::file("prelude.kern"))}));
  }

  Shared read(const Source& source) {
    FileSyntax file = parse_file(source);
    auto library = std::make_shared<Library>();
    library->prelude = prelude_;
    library->kernels = std::move(file.kernels);
    for (const Identifier& name : file.imports) {
      Shared imported = shipped(source, name);
      if (std::ranges::count(library->imports, imported) > 0) continue;
      library->imports.push_back(std::move(imported));
    }
    resolve(source, std::move(file.functions), *library);
    return library;
  }

 private:
  Shared shipped(const Source& importer, const Identifier& name) {
    if (const auto found = shipped_.find(name.text); found != shipped_.end()) return found->second;
    auto text = templates::functions_source(name.text);
    if (!text) text = templates::kernel_source(name.text);
    if (!text) {
      std::vector<std::string_view> known = templates::functions_names();
      const std::string remedy =
          fmt::format("import one of {}, or a shipped kernel", fmt::join(known, ", "));
      std::ranges::copy(templates::kernel_names(), std::back_inserter(known));
      fail_at(importer, name.span, fmt::format("isobit ships no file `{}`", name.text),
              suggest(name.text, known, remedy));
    }
    Shared library = read(normalized({name.text + ".kern", std::string(*text)}));
    return shipped_[name.text] = std::move(library);
  }

  Shared prelude_;
  std::map<std::string, Shared> shipped_;
};

// In the order in which a name is looked up.
std::vector<const Library*> libraries_seen_by(const Library& library) {
  std::vector<const Library*> seen{&library};
  for (const Shared& imported : library.imports) seen.push_back(imported.get());
  if (library.prelude != nullptr) seen.push_back(library.prelude.get());
  return seen;
}

}  // namespace

std::shared_ptr<const Library> read_library(const Source& source) { return Reader().read(source); }

Callee find_function(const Library& library, std::string_view name) {
  for (const Library* holder : libraries_seen_by(library)) {
    const auto found = holder->functions.find(name);
    if (found != holder->functions.end()) return {&found->second, holder};
    if (name.starts_with('_')) break;
  }
  return {};
}

std::vector<std::string_view> function_names(const Library& library) {
  std::vector<std::string_view> names;
  for (const Library* holder : libraries_seen_by(library)) {
    for (const auto& [name, function] : holder->functions) {
      if (holder == &library || !name.starts_with('_')) names.push_back(name);
    }
  }
  return names;
}

bool is_left_to_lowering(const Callee& callee, const Library& library) {
  return callee.function->is_scalar &&
         (callee.library == &library || callee.library == library.prelude.get());
}

}  // namespace isobit::language
