// Prints an Attention's own arithmetic as the struct Product, which is all that the parts in
// templates/device/attention know of the kernel.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "codegen/attention/attention.h"
#include "codegen/dot/printer.h"

namespace isobit::codegen::attention {

// Whether queries, keys and values are all plain loads of lines that lie in aligned pieces.
bool has_aligned_lines(const Problem& problem, const Attention& attention);

class Formulas {
 public:
  Formulas(const Problem& problem, int stage);

  // name(), which returns the address of a scratch tensor.
  void add_scratch(std::string_view name, language::TensorId tensor, DType dtype);

  const dot::ArgumentList& arguments() const { return arguments_; }
  std::string text() const;

 private:
  using NodeId = language::NodeId;

  // A body that has the loops' variables under their usual names.
  dot::Body body();
  // The node's value, where the parts that vary with the row alone come from `row`.
  std::string value(dot::Body& body, NodeId node);
  void add(std::string_view declaration, dot::Body body, NodeId node);
  void add_constant(std::string_view type, std::string_view name, std::string_view value);

  void add_range(std::string_view name, const Attention::Range& range);
  void add_line(std::string_view name, const Attention::Line& line);
  void add_softmax();
  void add_totals();
  void add_rows();

  const Problem& problem_;
  const language::Program& program_;
  const language::Store& store_;
  const Attention& a_;
  dot::ArgumentList arguments_;
  std::vector<NodeId> row_values_;
  std::string declarations_;
  std::string members_;
};

}  // namespace isobit::codegen::attention
