// Prints `struct Product`, which is all that the device's parts know of a kernel: its sizes, where
// a row's and a column's elements lie, each row's group, and the epilogue.
#pragma once

#include <string>
#include <string_view>

#include "codegen/dot/gemm.h"
#include "codegen/dot/printer.h"

namespace isobit::codegen::dot {

// The bytes of Product::Row: a row's number, and the epilogue's values that depend on it alone.
int row_bytes(const Gemm& gemm);

// Gives the column, and the indices that choose the weights, the values that `column` and `group`
// stand for. A group that doesn't exist has indices that are out of range.
void define_line(const Gemm& gemm, Body& body);

class ProductSource {
 public:
  explicit ProductSource(const Gemm& gemm) : gemm_(gemm), arguments_(gemm.problem) {}

  // rows(), and group(row), which is -1 for a row that is left out.
  void add_groups();
  // The sizes, input(row), weights(dot, group, column), output(row), row(index) and finish(...).
  // Computed weights have those of formula_source.h in place of weights(...).
  // Also a fold's row_scales(row, block) and column_scales(group, column, block), which are safe
  // for any arguments, and accumulate(dot, total, sum, row, column), which adds one block's term.
  void add_product();
  // combine(outer, column, results, step), which stores one element of the next stage.
  void add_combine(const Combine& combine);
  // The next stage in pieces: peak_term(result), code_pair(low, high, peak), codes(row) and
  // store_scale(row, run, peak).
  void add_quantizer(const Quantizer& quantizer);
  // name(), which returns the address of a scratch tensor of i32.
  void add_scratch(std::string_view name, TensorId tensor);
  void add_method(std::string_view declaration, std::string_view result);

  ArgumentList& arguments() { return arguments_; }
  const ArgumentList& arguments() const { return arguments_; }
  std::string text() const;

 private:
  Body body() { return {gemm_.program, arguments_}; }
  // Gives the variables the values at which a row-major count reaches `number`.
  Body counted(Body result, std::string_view number, std::span<const VarId> variables);
  Body row_body(std::string_view row) { return counted(body(), row, gemm_.row_variables); }
  template <typename Value>
  void add_constant(std::string_view type, std::string_view name, const Value& value);
  void add_extent(std::string_view name, NodeId extent);
  // The address of an operand's first element along k, or null if it is out of range.
  std::string first_element(Body& body, const Operand& operand,
                            std::map<int, std::string> given = {});
  void add_operands();
  void add_scales();
  void add_output();
  void add_epilogue();

  const Gemm& gemm_;
  ArgumentList arguments_;
  std::string declarations_;
  std::string members_;
};

}  // namespace isobit::codegen::dot
