// Prints the core IR. Everything is declared on a line of its own, just before its first use.
#include <array>
#include <bit>
#include <unordered_set>

#include "language/ir.h"
#include "support/error.h"
#include "support/ieee_arithmetic.h"

namespace isobit::language {
namespace {

constexpr auto kOpNames = std::to_array<std::string_view>(
    {"const",  "size",   "var",      "load",   "let",  "carried",    "result",
     "widen",  "narrow", "to_float", "to_int", "bits", "from_bits",  "decoded",
     "exp2",   "add",    "sub",      "mul",    "neg",  "abs",        "div",
     "min",    "max",    "fma",      "sqrt",   "mod",  "shl",        "shr",
     "and",    "or",     "xor",      "not",    "less", "less_equal", "equal",
     "select", "sum",    "fold",     "max_of", "dot",  "loop"});
static_assert(kOpNames.size() == static_cast<size_t>(Op::Loop) + 1);

constexpr std::array<std::string_view, 3> kKindNames{"int", "float", "bool"};
constexpr std::array<std::string_view, 4> kRoleNames{"input", "inout", "output", "temporary"};

std::string_view type_name(Type type) {
  return type.kind == Type::Element ? name_of(type.dtype) : kKindNames.at(type.kind);
}

std::string constant_text(const Node& node) {
  if (node.type.kind == Type::Int) return std::to_string(node.value);
  if (node.type.kind == Type::Bool) return node.value != 0 ? "true" : "false";
  const IeeeArithmetic ieee;
  const auto number = std::bit_cast<float>(static_cast<uint32_t>(node.value));
  // The shortest decimal that reads back tells all floats apart, except NaNs.
  if (node.type.kind == Type::Float && !__builtin_isnan(number)) return fmt::format("{}f", number);
  return fmt::format("{}({:#x})", type_name(node.type), static_cast<uint64_t>(node.value));
}

class Printer {
 public:
  explicit Printer(const Program& program) : program_(program) {}

  const std::string& text() const { return text_; }

  const std::string& tensor(TensorId id) {
    const Tensor& tensor = program_.tensors[id];
    if (tensors_.insert(id).second) {
      const std::string shape = list(tensor.shape);
      text_ += fmt::format("{} {}: {}[{}]\n", kRoleNames.at(static_cast<int>(tensor.role)),
                           tensor.name, name_of(tensor.dtype), shape);
    }
    return tensor.name;
  }

  void requirement(const Requirement& requirement) {
    const std::string& condition = value(requirement.condition);
    text_ += fmt::format("requires {}\n", condition);
  }

  void store(const Store& store) {
    const std::string& target = tensor(store.tensor);
    const std::string loops = variable_list(store.variables);
    const std::string indices = list(store.indices, store.checked);
    const std::string& condition = value(store.condition);
    const std::string& stored = value(store.value);
    text_ +=
        fmt::format("for ({}) where {}: {}[{}] = {}\n", loops, condition, target, indices, stored);
  }

 private:
  // A checked index is followed by a question mark.
  std::string list(const std::vector<NodeId>& nodes, unsigned checked = 0) {
    std::string text;
    for (const NodeId id : nodes) {
      text += (text.empty() ? "" : ", ") + value(id) + ((checked & 1) != 0 ? "?" : "");
      checked >>= 1;
    }
    return text;
  }

  std::string variable_list(const std::vector<VarId>& ids) {
    std::string text;
    for (const VarId id : ids) text += (text.empty() ? "" : ", ") + variable(id);
    return text;
  }

  const std::string& variable(VarId id) {
    const auto [entry, fresh] = variables_.try_emplace(id, fmt::format("${}", variables_.size()));
    const std::string& name = entry->second;
    if (fresh) {
      const auto extent = program_.variables[id].extent;
      const bool has_range = extent && !program_.variables[id].is_carried;
      const std::string range = has_range ? " < " + value(*extent) : "";
      text_ += fmt::format("var {}{}\n", name, range);
    }
    return name;
  }

  const std::string& let(int64_t id) {
    if (const auto found = lets_.find(id); found != lets_.end()) return found->second;
    const Let& let = program_.lets[id];
    const std::string parameters = variable_list(let.parameters);
    const std::string& body = value(let.body);
    std::string name = fmt::format("{}.{}", let.name, lets_.size());
    text_ += fmt::format("let {}[{}] = {}\n", name, parameters, body);
    return lets_[id] = std::move(name);
  }

  std::string operation(const Node& node) {
    const std::string_view name = kOpNames.at(static_cast<int>(node.op));
    if (node.op == Op::Load || node.op == Op::Let) {
      const std::string& target =
          node.op == Op::Load ? tensor(static_cast<TensorId>(node.value)) : let(node.value);
      return fmt::format("{}[{}]", target, list(node.operands, node.checked));
    }
    if (node.op == Op::Result) return fmt::format("{}.{}", value(node.operands[0]), node.value);
    const std::string over =
        is_reduction(node.op) ? variable(static_cast<VarId>(node.value)) + ": " : "";
    return fmt::format("{}({}{})", name, over, list(node.operands));
  }

  std::string define(const Node& node) {
    if (node.op == Op::Const) return constant_text(node);
    if (node.op == Op::Size) return program_.dyn_sizes[node.value];
    if (node.op == Op::Var || node.op == Op::Carried)
      return variable(static_cast<VarId>(node.value));
    const std::string definition = operation(node);
    std::string name = fmt::format("%{}", operations_++);
    text_ += fmt::format("  {}: {} = {}\n", name, type_name(node.type), definition);
    return name;
  }

  const std::string& value(NodeId id) {
    if (const auto found = values_.find(id); found != values_.end()) return found->second;
    return values_.emplace(id, define(program_[id])).first->second;
  }

  const Program& program_;
  std::string text_;
  int operations_ = 0;
  std::unordered_set<TensorId> tensors_;
  std::unordered_map<NodeId, std::string> values_;
  std::unordered_map<VarId, std::string> variables_;
  std::unordered_map<int64_t, std::string> lets_;
};

}  // namespace

std::string to_string(const Program& program, std::span<const Store> stores) {
  Printer printer(program);
  for (const Store& store : stores) printer.store(store);
  return printer.text();
}

std::string to_string(const Program& program) {
  std::string header = fmt::format("kernel {}\n", program.name);
  for (const std::string& size : program.dyn_sizes) header += fmt::format("dyn {}\n", size);
  Printer printer(program);
  for (TensorId id = 0; id < program.tensors.size(); ++id) printer.tensor(id);
  for (const Requirement& requirement : program.requirements) printer.requirement(requirement);
  for (const Store& store : program.stores) printer.store(store);
  return header + printer.text();
}

}  // namespace isobit::language
