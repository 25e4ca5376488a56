// Turns a kernel's expressions and statements into the core IR, inlining its scalar functions.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "isobit/tensor.h"
#include "language/ir.h"
#include "language/syntax.h"
#include "language/top.h"
#include "language/typing.h"

namespace isobit::language {

class Lowering {
 public:
  // `bindings` has each type parameter and static size, and `program` its dyn sizes.
  Lowering(const KernelSyntax& kernel, const Bindings& bindings, Program& program,
           Selections& selections);

  // An Int or a Bool that each call can evaluate from its sizes.
  NodeId extent(const Expr& expr);
  NodeId requirement(const Expr& expr);

  void add_tensor(Tensor tensor);
  void add_let(const LetSyntax& syntax);
  void add_store(const StoreSyntax& syntax);

 private:
  // The names and functions that an expression sees.
  struct Frame {
    const Library* library = nullptr;  // Of the function. In the kernel, each call has its own.
    std::optional<Span> call;          // Within the prelude, the place of the user's call.
    std::map<std::string_view, Value> locals;

    Span place(const Expr& expr) const { return call.value_or(expr.span); }
  };

  struct NamedLet {
    const LetSyntax* syntax = nullptr;
    std::optional<int> id;  // None if it is inlined at each use.
    Value body;
  };

  // The extents of the axes that a variable indexes alone, each with one tensor that has it.
  using Axes = std::map<NodeId, std::string_view>;
  struct Ranges {
    Axes direct;
    Axes through_lets;

    const Axes& nearest() const { return direct.empty() ? through_lets : direct; }
  };

  Value lower(const Expr& expr, Frame& frame);
  Value dispatch(const Expr& expr, Frame& frame);
  std::vector<Value> lower_all(const std::vector<Expr>& exprs, Frame& frame);
  NodeId optional_condition(const Expr& expr, Frame& frame);
  NodeId checked_extent(NodeId node, Span span);
  std::vector<NodeId> indices(const Expr& expr, Frame& frame);
  uint8_t data_axes(const std::vector<NodeId>& indices);

  Value operation(const Expr& expr, Frame& frame);
  Value computed(NodeId node, std::span<const Value> operands);
  Value read(const Expr& expr, Frame& frame);
  NodeId load(TensorId tensor, std::vector<NodeId> indices, Span span);
  Value use_let(const NamedLet& let, std::vector<NodeId> indices, Span span);
  Value call(const Expr& expr, Frame& frame);
  NodeId reduction(const Expr& expr, Frame& frame);
  NodeId reduce(std::string_view name, VarId variable, NodeId condition, NodeId term, Span span);

  // In lowering_blocks.cpp.
  Value block(const Expr& expr, Frame& frame);
  void run_statements(std::span<const Expr> statements, Frame& frame);
  void run_loop(const Expr& loop, Frame& frame);

  VarId bind_variable(const std::string& name, Frame& frame);
  void infer_range(VarId variable, Span span, std::string_view remedy);

  const KernelSyntax& kernel_;
  const Bindings& bindings_;
  Program& program_;
  Selections& selections_;
  Typing typing_;
  std::map<std::string_view, NodeId> sizes_;
  std::map<std::string, TensorId, std::less<>> tensors_;
  std::map<std::string_view, NamedLet> lets_;
  std::unordered_map<int64_t, Ranges> ranges_;  // By variable.
  std::map<std::pair<const LetSyntax*, std::vector<NodeId>>, Value> inlined_;
  int nesting_ = 0;
  int operations_ = 0;
};

}  // namespace isobit::language
