// Takes each kernel of a source through expansion and the resolver.
#include <algorithm>

#include "language/declare.h"
#include "language/definition.h"
#include "language/expand.h"
#include "language/library.h"
#include "language/limits.h"
#include "language/resolve.h"
#include "language/spelling.h"
#include "support/error.h"
#include "support/ieee_arithmetic.h"

namespace isobit::language {
namespace {

// The kernels of a source, in the order in which their names first appear.
class Variants {
 public:
  Variants(const Source& source, const Library& library) : source_(source), library_(library) {
    for (const KernelSyntax& kernel : library.kernels) add(kernel);
  }

  const std::vector<Variant>& all() const { return all_; }

 private:
  void add(const KernelSyntax& kernel) {
    Variant variant = kernel.base ? base_of(kernel) : Variant{&kernel, &library_};
    variant.declared = &kernel;
    if (!kernel.summary.empty()) variant.summary = kernel.summary;
    apply(kernel, variant.settings);
    const auto [entry, fresh] = places_.emplace(kernel.name.text, all_.size());
    if (fresh) return all_.push_back(std::move(variant));
    if (!kernel.base || kernel.base->text != kernel.name.text) already_defined(kernel.name);
    all_[entry->second] = std::move(variant);
  }

  Variant base_of(const KernelSyntax& variant) const {
    const Identifier& name = *variant.base;
    if (const auto own = places_.find(name.text); own != places_.end()) return all_[own->second];
    std::vector<std::string_view> known;
    for (const auto& imported : library_.imports) {
      for (const KernelSyntax& kernel : imported->kernels) {
        if (kernel.name.text == name.text) return {&kernel, imported.get(), kernel.summary};
        known.push_back(kernel.name.text);
      }
    }
    for (const auto& entry : places_) known.push_back(entry.first);
    fail_at(source_, name.span, fmt::format("unknown kernel `{}`", name.text),
            suggest(name.text, known, "define it above this line, or import it"));
  }

  // The variant's own settings come first, and replace those of its base.
  void apply(const KernelSyntax& variant, std::vector<const Setting*>& settings) const {
    std::map<std::string_view, const Setting*> own;
    std::vector<const Setting*> all;
    for (const Setting& setting : variant.settings) {
      if (!own.emplace(setting.name.text, &setting).second) already_defined(setting.name);
      all.push_back(&setting);
    }
    std::ranges::copy_if(settings, std::back_inserter(all),
                         [&](const Setting* old) { return !own.contains(old->name.text); });
    check_count(source_, all.size(), kMaxParameters, variant.name.span, "settings");
    settings = std::move(all);
  }

  [[noreturn]] void already_defined(const Identifier& name) const {
    fail_at(source_, name.span, fmt::format("`{}` is already defined", name.text),
            "choose another name");
  }

  const Source& source_;
  const Library& library_;
  std::vector<Variant> all_;
  std::map<std::string_view, size_t> places_;
};

}  // namespace

std::vector<Definition> parse(Source source) {
  // The caller's rounding mode would change how literals are read.
  const IeeeArithmetic ieee;
  const auto shared = std::make_shared<const Source>(normalized(std::move(source)));
  const auto library = read_library(*shared);
  if (library->kernels.empty()) {
    fail_at(*shared, {}, "there is no kernel in this text",
            "add one, such as kernel copy<F>(x: F[N]) -> (y: F[N]) { y[i] = x[i] }");
  }

  std::vector<Definition> definitions;
  const Variants variants(*shared, *library);
  int expanded = 0;
  for (const Variant& variant : variants.all()) {
    KernelSyntax kernel = expand(*shared, library, variant, expanded);
    Signature signature = declare(*shared, kernel);
    resolve(*shared, signature, kernel);
    definitions.push_back(
        {std::move(signature), shared, std::make_shared<const KernelSyntax>(std::move(kernel))});
  }
  return definitions;
}

}  // namespace isobit::language
