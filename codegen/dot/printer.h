// Prints scalar expressions of the core IR as device C++, over templates/device/scalar.cuh.
// No name from the kernel's text appears in the output.
#pragma once

#include <map>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "codegen/codegen.h"

namespace isobit::codegen::dot {

std::string_view type_name(DType dtype);
std::string_view type_name(language::Type type);
// The Format of a float narrower than f32, such as "Format::BF16".
std::string_view format_name(DType dtype);

// The alignment of a struct of `values`, which is 4 at least.
int struct_alignment(const language::Program& program, std::span<const language::NodeId> values);
// Its size, if they follow `bytes` of other fields.
int struct_bytes(const language::Program& program, std::span<const language::NodeId> values,
                 int bytes = 0);

// The launch arguments that printed code uses, in order of first use.
class ArgumentList {
 public:
  explicit ArgumentList(const Problem& problem) : problem_(problem) {}

  // Each returns the name of the field of Product that holds the argument.
  std::string pointer(language::TensorId tensor, DType dtype);
  std::string size(int dyn);
  std::string tensor_map(int index);
  // A constant instead, where the layout fixes it.
  std::string stride(language::TensorId tensor, int axis);

  struct Field {
    Argument argument;
    std::string type;
    std::string name;
  };
  const std::vector<Field>& fields() const { return fields_; }

 private:
  std::string add(const Field& field);

  const Problem& problem_;
  std::vector<Field> fields_;
};

// The body of one function. It has no branches: every load that isn't plainly in range is tested,
// which makes it safe to evaluate both arms of a Select.
class Body {
 public:
  Body(const language::Program& program, ArgumentList& arguments)
      : program_(program), arguments_(arguments) {}

  // Gives a node, or a variable, a value that the function has at hand.
  void define(language::NodeId node, std::string expression);
  void define_variable(language::VarId variable, std::string expression);
  // The node's value is printed anew when it is next needed.
  void forget(language::NodeId node) { values_.erase(node); }
  // Makes a Load read `array` instead, at `step` times its index on `axis`.
  void redirect(language::NodeId load, std::string array, int axis, std::string step);
  // Makes loads test even the indices that are variables, which the caller may then give any value.
  void distrust_variables() { trusts_variables_ = false; }
  // Promises that the function gives nothing but these, which lets `bits` skip some tests for NaN.
  void serve_only(std::span<const language::NodeId> roots);
  void line(std::string_view statement);

  // Prints what the node needs, and returns an expression for it. Float sums and folds of a static
  // length are unrolled.
  std::string value(language::NodeId node);

  // Where an element lies, and whether it exists. An empty `test` means that it always does.
  struct Address {
    std::string pointer;
    std::string test;
  };
  // `given` holds expressions for axes whose indices are known to be in range.
  Address address(language::TensorId tensor, const std::vector<language::NodeId>& indices,
                  const std::map<int, std::string>& given = {});

  // The whole function, indented as a method.
  std::string method(std::string_view declaration, std::string_view result) const;

 private:
  struct Redirection {
    std::string array;
    int axis = 0;
    std::string step;
  };

  std::string local(std::string_view type, std::string_view text);
  std::string expression(language::NodeId id);
  std::string reduction(const language::Node& node);
  std::string load(const language::Node& node);
  bool is_in_range(language::NodeId index, language::NodeId extent) const;

  const language::Program& program_;
  ArgumentList& arguments_;
  std::map<language::NodeId, std::string> values_;
  std::map<language::VarId, std::string> variables_;
  std::map<language::NodeId, Redirection> redirections_;
  std::unordered_set<language::NodeId> raw_bits_;
  std::string text_;
  int locals_ = 0;
  bool trusts_variables_ = true;
};

// The expression that rounds or wraps `value` to an element.
std::string narrowed(DType dtype, std::string_view value);

}  // namespace isobit::codegen::dot
