#include "language/expand.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <set>

#include "isobit/tensor.h"
#include "language/encodings.h"
#include "language/inliner.h"
#include "language/limits.h"
#include "language/options.h"
#include "language/spelling.h"
#include "language/unparse.h"

namespace isobit::language {
namespace {

using NameSet = std::set<std::string, std::less<>>;

// let name[_axis0, ...] = from_bits(...), which holds any float, NaN payloads included.
LetSyntax constant_let(const ParameterSyntax& input, float value, const Library& home) {
  const Span span = input.name.span;
  const auto bits = std::bit_cast<uint32_t>(value);
  LetSyntax let{
      input.name, {}, {.kind = Expr::Call, .text = "from_bits", .span = span, .depth = 2}};
  let.body.home = &home;
  let.body.operands.push_back({Expr::Integer, fmt::format("{:#x}", bits), span, {}, bits});
  for (size_t axis = 0; axis < input.shape().size(); ++axis) {
    let.parameters.push_back({fmt::format("_axis{}", axis), span});
  }
  return let;
}

// Replaces each item that is just `name` by one like it for each of `names`.
template <typename Item>
void split_name(std::vector<Item>& items, const std::string& name, const std::vector<Expr>& names) {
  std::vector<Item> result;
  for (Item& item : items) {
    bool is_name = item.text == name;
    if constexpr (std::is_same_v<Item, Expr>) is_name &= item.kind == Expr::Name;
    if (!is_name) {
      result.push_back(std::move(item));
      continue;
    }
    for (const Expr& each : names) result.emplace_back(item).text = each.text;
  }
  items = std::move(result);
}

bool is_same_type(const Expr& a, const Expr& b) {
  return a.text == b.text && std::ranges::equal(a.operands, b.operands, is_same_type);
}

// `dyn` may stand on any mention of a size, so it must outlive a type that goes.
void copy_dyn(const Expr& from, Expr& to) {
  to.is_dyn |= from.is_dyn;
  for (size_t i = 0; i < to.operands.size(); ++i) copy_dyn(from.operands[i], to.operands[i]);
}

void drop_unused_lets(KernelSyntax& kernel) {
  NameSet used;
  const auto note = [&](const Expr& expr) {
    if (is_read(expr)) used.insert(expr.text);
  };
  std::vector<LetSyntax> all = std::exchange(kernel.lets, {});
  for_each_expression(kernel, note);
  for (auto let = all.rbegin(); let != all.rend(); ++let) {
    if (used.contains(let->name.text)) for_each_part(let->body, note);
  }
  std::vector<size_t> kept_above{0};
  for (LetSyntax& let : all) {
    if (used.contains(let.name.text)) kernel.lets.push_back(std::move(let));
    kept_above.push_back(kernel.lets.size());
  }
  for (StoreSyntax& store : kernel.stores) store.lets_above = kept_above[store.lets_above];
}

class Expander {
 public:
  Expander(const Source& source, std::shared_ptr<const Library> library, const Variant& variant,
           int& expanded)
      : source_(source),
        variant_(variant),
        base_(*variant.base),
        plain_{.name = variant.declared->name,
               .summary = std::string(variant.summary),
               .declaration = base_.declaration,
               .text = base_.text,
               .generics_end_in_comma = base_.generics_end_in_comma,
               .inputs_end_in_comma = base_.inputs_end_in_comma,
               .library = std::move(library)},
        inliner_(source, variant, plain_, expanded) {
    for (const Setting* setting : variant.settings) settings_[setting->name.text] = setting;
  }

  KernelSyntax expand() {
    declare_names();
    for (const Setting& option : base_.options) declare_option(option);
    for (const ParameterSyntax& parameter : base_.parameters) add_parameter(parameter);
    for (const Expr& requirement : base_.requirements) add_requirement(requirement);
    compile_constants_in();
    add_statements();
    for (const Setting* setting : in_place_) write_in_place(*setting);
    const bool has_choices = !base_.options.empty() ||
                             std::ranges::any_of(base_.parameters, &ParameterSyntax::is_optional);
    if (has_choices) drop_unused_lets(plain_);
    check_absent_are_unread();
    add_generics();
    for (const Setting* setting : variant_.settings) {
      if (settings_.contains(setting->name.text)) split_axis(*setting);
    }
    plain_.is_as_written = variant_.declared == &base_ && !has_choices && base_.functions.empty() &&
                           !inliner_.has_changed();
    return std::move(plain_);
  }

 private:
  // Takes the setting for a name, if there is one. Those that are left at the end split axes.
  const Setting* take(std::string_view name) {
    auto taken = settings_.extract(name);
    return taken ? taken.mapped() : nullptr;
  }

  void declare_names() {
    for (const Identifier& name : base_.generics) inliner_.declare(name);
    for (const ParameterSyntax& parameter : base_.parameters) {
      inliner_.declare(parameter.name);
      if (!parameter.is_optional) continue;
      const auto setting = settings_.find(parameter.name.text);
      const Expr* value = setting != settings_.end() ? &setting->second->value : nullptr;
      const bool is_given = value != nullptr && (value->kind != Expr::Bool || value->value != 0);
      inliner_.declare_optional(parameter.name, is_given);
      if (!is_given) absent_.insert(parameter.name.text);
    }
    // Any other name in an axis is a size.
    NameSet options;
    for (const Setting& option : base_.options) options.insert(option.name.text);
    const auto declare_size = [&](const Expr& part) {
      if (part.kind != Expr::Name || options.contains(part.text)) return;
      inliner_.declare({part.text, part.span});
    };
    const auto declare_axes = [&](const Expr& type, const auto& self) -> void {
      if (type.kind != Expr::If) {
        for (const Expr& axis : type.operands) for_each_part(axis, declare_size);
        return;
      }
      self(type.operands[1], self);
      self(type.operands[2], self);
    };
    for (const ParameterSyntax& each : base_.parameters) declare_axes(each.type, declare_axes);
  }

  void declare_option(const Setting& option) {
    Expr usual = inliner_.in_signature(option.value);
    if (option.is_let) {
      for_each_part(usual, [&](Expr& part) {
        if (part.kind != Expr::Name || part.is_chosen) return;
        inliner_.declare({part.text, part.span});
        part.home = nullptr;
      });
      return inliner_.declare_option(option.name, std::move(usual));
    }
    std::optional<Expr> value;
    if (const Setting* setting = take(option.name.text)) {
      value = setting->value;
      value->home = plain_.library.get();
    }
    const OptionCheck check{source_, *plain_.library, base_.generics};
    inliner_.declare_option(option.name,
                            check.value_of(option.name, usual, value ? &*value : nullptr));
  }

  void add_parameter(const ParameterSyntax& written) {
    const Setting* setting = take(written.name.text);
    if (absent_.contains(written.name.text)) return note_replaced_type(written.type);
    ParameterSyntax parameter{.name = inliner_.placed(written.name),
                              .role = written.role,
                              .type = inliner_.type(written.type),
                              .is_packed = written.is_packed};
    if (written.type.kind == Expr::If && is_none(parameter.type)) {
      absent_.insert(written.name.text);
      if (written.role != Role::Input) unwritten_.insert(written.name.text);
      return note_replaced_type(written.type);
    }
    if (setting != nullptr && written.role != Role::Input && names_tensor(setting->value)) {
      in_place_.push_back(setting);
    } else if (setting != nullptr && unparse(setting->value) == "packed" && !is_generic("packed")) {
      parameter.is_packed = true;
    } else if (setting != nullptr && !(written.is_optional && setting->value.kind == Expr::Bool)) {
      note_replaced_type(parameter.type);
      const Expr& value = setting->value;
      const bool is_input = written.role == Role::Input;
      if (const auto number = float_in(value); number && is_input) {
        constants_.emplace(written.name.text, constant_let(parameter, *number, *plain_.library));
        plain_.inputs_end_in_comma |= is_last_input(written);
        return;
      }
      const bool is_type = dtype_named(value.text) || code_type_named(value.text) != nullptr;
      if (value.kind != Expr::Name || !(is_type || is_generic(value.text))) {
        refuse_setting(source_, value.span,
                       fmt::format("{} must be {}a dtype{}, not {}", written.name.text,
                                   written.is_optional ? "true, false, " : "",
                                   is_input ? " or a number" : "", unparse(value)),
                       "it is a tensor");
      }
      parameter.type.text = value.text;
    }
    plain_.parameters.push_back(std::move(parameter));
  }

  bool is_generic(std::string_view name) const {
    return std::ranges::count(base_.generics, name, &Identifier::text) > 0;
  }

  bool is_none(const Expr& type) const {
    return type.kind == Expr::Name && type.text == "none" && !is_generic(type.text);
  }

  bool names_tensor(const Expr& value) const {
    const auto name_of = [](const ParameterSyntax& each) { return each.name.text; };
    return value.kind == Expr::Name && !dtype_named(value.text) &&
           std::ranges::count(base_.parameters, value.text, name_of) > 0;
  }

  // `y = x` makes x an inout, and gives it y's store. Its reads still give the old values.
  void write_in_place(const Setting& setting) {
    const auto named = [&](const std::string& name) {
      return std::ranges::find(plain_.parameters, name,
                               [](const ParameterSyntax& each) { return each.name.text; });
    };
    const auto result = named(setting.name.text);
    const auto input = named(setting.value.text);
    if (input == plain_.parameters.end() || input->role != Role::Input ||
        !is_same_type(input->type, result->type)) {
      refuse_setting(
          source_, setting.value.span,
          fmt::format("{} can't be written over {}", setting.name.text, setting.value.text),
          fmt::format("name an input that is also {}", unparse(result->type)));
    }
    input->role = Role::InOut;
    copy_dyn(result->type, input->type);
    plain_.parameters.erase(result);
    for (StoreSyntax& store : plain_.stores) {
      if (store.target.text == setting.name.text) store.target.text = setting.value.text;
    }
  }

  bool is_last_input(const ParameterSyntax& input) const {
    const auto* const end = base_.parameters.data() + base_.parameters.size();
    return std::all_of(&input + 1, end, [&](const ParameterSyntax& later) {
      return later.role == Role::Output || absent_.contains(later.name.text);
    });
  }

  void note_replaced_type(const Expr& type) {
    for_each_part(type, [&](const Expr& part) { replaced_.insert(part.text); });
  }

  void add_requirement(const Expr& written) {
    Expr condition = inliner_.in_signature(written);
    if (condition.kind != Expr::Bool || !condition.is_chosen) {
      return plain_.requirements.push_back(std::move(condition));
    }
    if (condition.value != 0) return;
    refuse_setting(source_, variant_.settings.empty() ? condition.span : plain_.name.span,
                   fmt::format("{} requires {}", base_.name.text, unparse(written)),
                   "change its options");
  }

  void compile_constants_in() {
    for (const Setting* setting : variant_.settings) {
      const auto constant = constants_.find(setting->name.text);
      if (constant != constants_.end()) plain_.lets.push_back(std::move(constant->second));
    }
  }

  void add_statements() {
    size_t lets_done = 0;
    const auto add_lets = [&](size_t count) {
      while (lets_done < count) {
        LetSyntax let = inliner_.let(base_.lets[lets_done++]);
        plain_.lets.push_back(std::move(let));
      }
    };
    for (const StoreSyntax& store : base_.stores) {
      if (unwritten_.contains(store.target.text)) continue;
      add_lets(store.lets_above);
      plain_.stores.push_back(inliner_.store(store));
    }
    add_lets(base_.lets.size());
  }

  void check_absent_are_unread() const {
    for_each_expression(plain_, [&](const Expr& expr) {
      if (!is_read(expr) || !absent_.contains(expr.text)) return;
      fail_at(source_, expr.span,
              fmt::format("the optional `{}` is read, but isn't given", expr.text),
              fmt::format("read it only under `if given({})`", expr.text));
    });
  }

  // A generic goes with the last parameter that has it, if the body doesn't use it either.
  void add_generics() {
    for_each_expression(plain_, [&](const Expr& expr) { replaced_.erase(expr.text); });
    for (const Identifier& name : base_.generics) {
      const bool is_dropped = replaced_.contains(name.text);
      if (!is_dropped) plain_.generics.push_back(inliner_.placed(name));
      plain_.generics_end_in_comma |= is_dropped && &name == &base_.generics.back();
    }
  }

  // `T = [T0, T1]` puts two axes wherever T is one, and `t = [t0, t1]` two indices.
  void split_axis(const Setting& setting) {
    if (setting.value.kind != Expr::List) refuse_unknown(setting.name);
    const std::vector<Expr>& names = setting.value.operands;
    const auto is_name = [](const Expr& expr) { return expr.kind == Expr::Name; };
    check_count(source_, names.size(), kMaxRank, setting.value.span, "axes");
    if (!std::ranges::all_of(names, is_name)) {
      refuse_setting(source_, setting.value.span, "a list may hold only names",
                     "split an axis and its index as in T = [T0, T1], t = [t0, t1]");
    }
    if (std::ranges::count(names, setting.name.text, &Expr::text) > 0) refuse_split(setting);
    bool is_used = false;
    for_each_expression(plain_, [&](Expr& expr) {
      if (expr.kind != Expr::Index) return;
      is_used |= std::ranges::count(expr.operands, setting.name.text, &Expr::text) > 0;
      split_name(expr.operands, setting.name.text, names);
      check_count(source_, expr.operands.size(), kMaxRank, expr.span, "axes");
    });
    if (!is_used) refuse_unknown(setting.name);
    for (LetSyntax& let : plain_.lets) {
      split_name(let.parameters, setting.name.text, names);
      check_count(source_, let.parameters.size(), kMaxRank, let.name.span, "axes");
    }
    for_each_expression(plain_, [&](const Expr& expr) {
      if (is_name(expr) && expr.text == setting.name.text) refuse_split(setting);
    });
  }

  [[noreturn]] void refuse_split(const Setting& setting) const {
    refuse_setting(
        source_, setting.name.span, fmt::format("`{}` can't be split", setting.name.text),
        "it must only stand by itself as an axis or an index, and its parts need new names");
  }

  [[noreturn]] void refuse_unknown(const Identifier& name) const {
    std::vector<std::string_view> known;
    for (const Setting& option : base_.options) {
      if (!option.is_let) known.push_back(option.name.text);
    }
    const std::string remedy =
        known.empty() ? "it declares none" : fmt::format("it has {}", fmt::join(known, ", "));
    for (const ParameterSyntax& parameter : base_.parameters) known.push_back(parameter.name.text);
    refuse_setting(source_, name.span,
                   fmt::format("{} has no option `{}`", base_.name.text, name.text),
                   suggest(name.text, known, remedy));
  }

  const Source& source_;
  const Variant& variant_;
  const KernelSyntax& base_;
  KernelSyntax plain_;
  Inliner inliner_;
  std::map<std::string_view, const Setting*> settings_;  // Those that nothing has taken yet.
  std::map<std::string_view, LetSyntax> constants_;
  std::vector<const Setting*> in_place_;
  NameSet absent_;
  NameSet unwritten_;  // The absent ones that have a store.
  NameSet replaced_;   // The names in the types of parameters that are gone or have another dtype.
};

}  // namespace

KernelSyntax expand(const Source& source, std::shared_ptr<const Library> library,
                    const Variant& variant, int& expanded) {
  return Expander(source, std::move(library), variant, expanded).expand();
}

}  // namespace isobit::language
