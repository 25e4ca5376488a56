// Infers a kernel's sizes and types from its arguments.
#include <algorithm>

#include "language/definition.h"
#include "language/limits.h"
#include "language/sizes.h"
#include "language/syntax.h"
#include "support/error.h"

namespace isobit::language {
namespace {

class Binder {
 public:
  Binder(const Definition& kernel, std::span<const TensorView> arguments, Bindings given)
      : signature_(kernel.signature),
        parameters_(kernel.syntax->arguments),
        arguments_(arguments),
        bindings_(std::move(given)) {}

  Bindings bind() {
    check_bindings(signature_, bindings_);
    if (arguments_.size() > parameters_.size()) {
      fail(ErrorKind::Argument, "{} has {} parameters, but is given {} tensors", signature_.name,
           parameters_.size(), arguments_.size());
    }
    for (size_t i = 0; i < arguments_.size(); ++i) {
      check_rank(i);
      bind_type(i);
    }
    // An axis such as H*D may have to wait for a later argument.
    for (size_t known = SIZE_MAX; known != bindings_.sizes.size();) {
      known = bindings_.sizes.size();
      for (size_t i = 0; i < arguments_.size(); ++i) {
        for (int axis = 0; axis < arguments_[i].rank; ++axis) bind_axis(i, axis);
      }
    }
    complete();
    return std::move(bindings_);
  }

 private:
  [[noreturn]] void refuse(size_t i, std::string_view found, std::string_view reason) const {
    fail(ErrorKind::Argument, "{}: {} is {}, but {}", signature_.name, parameters_[i].name.text,
         found, reason);
  }

  [[noreturn]] void refuse_shape(size_t i, std::string_view reason) const {
    refuse(i, shape_text(arguments_[i].sizes()), reason);
  }

  // "w13 makes I = 768"
  std::string cause(const std::string& name, std::string_view value) const {
    const auto origin = origins_.find(name);
    if (origin == origins_.end()) return fmt::format("{} is set to {}", name, value);
    return fmt::format("{} makes {} = {}", origin->second, name, value);
  }

  void check_rank(size_t i) const {
    if (arguments_[i].rank != parameters_[i].shape().size()) {
      std::string axes;
      for (const auto& axis : signature_.parameters[i].axes)
        axes += (axes.empty() ? "" : ", ") + axis;
      refuse_shape(i,
                   fmt::format("it must have rank {}: [{}]", parameters_[i].shape().size(), axes));
    }
    check_shape(signature_.name, parameters_[i].name.text, arguments_[i].sizes());
  }

  void bind_type(size_t i) {
    const Parameter& parameter = signature_.parameters[i];
    const DType dtype = arguments_[i].dtype;
    if (const auto fixed = dtype_named(parameter.type)) {
      if (dtype != *fixed) refuse(i, name_of(dtype), "it must be " + parameter.type);
      return;
    }
    const bool is_index = parameter.type == "index";
    if (is_index && dtype != DType::I32 && dtype != DType::I64) {
      refuse(i, name_of(dtype), "an index tensor must be i32 or i64");
    }
    const std::string& name = is_index ? parameter.name : parameter.type;
    const auto [entry, fresh] = bindings_.dtypes.emplace(name, dtype);
    if (fresh) origins_[name] = parameter.name;
    if (entry->second != dtype) refuse(i, name_of(dtype), cause(name, name_of(entry->second)));
  }

  void bind_axis(size_t i, int axis) {
    const Expr& size = parameters_[i].shape()[axis];
    const int64_t actual = arguments_[i].shape[axis];
    std::string_view unknown;
    for_each_part(size, [&](const Expr& part) {
      if (part.kind == Expr::Name && !bindings_.sizes.contains(part.text)) unknown = part.text;
    });
    const auto line = evaluate_size(signature_.name, size, bindings_, unknown);
    if (!line) return;
    if (line->slope == 0) {
      if (line->offset != actual) refuse_shape(i, disagreement(size, axis, line->offset));
      return;
    }
    const __int128 rise = static_cast<__int128>(actual) - line->offset;
    const __int128 value = rise / line->slope;
    if (rise % line->slope != 0 || value < 0 || value > kMaxSize) {
      refuse_shape(i,
                   fmt::format("no size {} makes {} equal {}", unknown, size_text(size), actual));
    }
    bindings_.sizes.emplace(unknown, static_cast<int64_t>(value));
    origins_[unknown] = parameters_[i].name.text;
  }

  std::string disagreement(const Expr& size, int axis, int64_t expected) const {
    std::string causes;
    for_each_part(size, [&](const Expr& part) {
      const auto bound = bindings_.sizes.find(part.text);
      if (part.kind != Expr::Name || bound == bindings_.sizes.end()) return;
      causes += (causes.empty() ? "" : " and ") + cause(part.text, std::to_string(bound->second));
    });
    if (causes.empty()) return fmt::format("its axis {} must be {}", axis, expected);
    if (size.kind == Expr::Name) return causes;
    return fmt::format("{}, so {} = {}", causes, size_text(size), expected);
  }

  void complete() {
    complete_statics(signature_, bindings_);
    for (const std::string& name : signature_.dyn_sizes) {
      if (!bindings_.sizes.contains(name)) fail_unbound(signature_.name, name, false);
    }
    for (size_t i = arguments_.size(); i < parameters_.size(); ++i) {
      const ParameterSyntax& parameter = parameters_[i];
      std::vector<int64_t> shape(parameter.shape().size());
      std::ranges::transform(parameter.shape(), shape.begin(), [&](const Expr& size) {
        return evaluate_size(signature_.name, size, bindings_)->offset;
      });
      check_shape(signature_.name, parameter.name.text, shape);
    }
  }

  const Signature& signature_;
  const std::vector<ParameterSyntax>& parameters_;
  std::span<const TensorView> arguments_;
  Bindings bindings_;
  std::map<std::string_view, std::string_view> origins_;  // The argument that bound each name.
};

}  // namespace

Bindings bind(const Definition& kernel, std::span<const TensorView> arguments, Bindings given) {
  return Binder(kernel, arguments, std::move(given)).bind();
}

std::vector<int64_t> dyn_values(const Program& program, const Bindings& bindings) {
  std::vector<int64_t> values;
  for (const std::string& name : program.dyn_sizes) {
    const auto found = bindings.sizes.find(name);
    if (found == bindings.sizes.end()) fail_unbound(program.name, name, false);
    check_size(program.name, name, found->second);
    values.push_back(found->second);
  }
  for (const Requirement& requirement : program.requirements) {
    if (program.evaluate(requirement.condition, values) != 0) continue;
    fail_requirement(program.name, requirement.text, bindings);
  }
  for (const Tensor& tensor : program.tensors) {
    std::array<int64_t, kMaxRank> shape{};
    std::ranges::transform(tensor.shape, shape.begin(),
                           [&](NodeId extent) { return program.evaluate(extent, values); });
    check_shape(program.name, tensor.name, std::span(shape).first(tensor.shape.size()));
  }
  return values;
}

}  // namespace isobit::language
