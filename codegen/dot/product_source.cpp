#include "codegen/dot/product_source.h"

#include <algorithm>
#include <set>

#include "codegen/dot/formula_source.h"
#include "codegen/dot/scaling.h"
#include "support/error.h"

namespace isobit::codegen::dot {
namespace {

using language::Node;
using language::Op;
using language::Program;

// The store's value before its last rounding, which templates do on two values at once.
NodeId unrounded(const Program& program, const language::Store& store) {
  const Node& root = program[store.value];
  return root.op == Op::Narrow ? root.operands[0] : store.value;
}

// The largest parts of the epilogue that don't depend on the column.
std::vector<NodeId> row_values(const Gemm& gemm) {
  const Program& program = gemm.program;
  const auto varies = [&](NodeId id) {
    const auto is_dot = [&](NodeId part) { return program[part].op == Op::Dot; };
    return program.depends_on(id, gemm.column) ||
           std::ranges::any_of(language::reachable(program, {&id, 1}), is_dot);
  };
  std::vector<NodeId> values;
  std::set<NodeId> seen;
  for (std::vector<NodeId> pending{unrounded(program, gemm.store)}; !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    const Node& node = program[id];
    if (is_reduction(node.op) || !seen.insert(id).second) continue;
    if (varies(id)) {
      pending.insert(pending.end(), node.operands.begin(), node.operands.end());
    } else if (!program.free_variables(id).empty()) {
      values.push_back(id);
    }
  }
  return values;
}

// The parts of a code that depend on its run's peak, and not on its own result. The compiler would
// repeat a division among them for each result.
std::vector<NodeId> run_values(const Program& program, const Quantizer::Part& codes) {
  std::set<NodeId> of_peak{codes.peak};
  std::set<NodeId> of_own{*codes.own};
  std::set<NodeId> values;
  for (const NodeId id : language::reachable(program, {&codes.store.value, 1})) {
    const std::vector<NodeId>& operands = program[id].operands;
    const auto uses = [&](const std::set<NodeId>& known) {
      return std::ranges::any_of(operands, [&](NodeId part) { return known.contains(part); });
    };
    if (uses(of_own)) {
      of_own.insert(id);
      std::ranges::copy_if(operands, std::inserter(values, values.end()),
                           [&](NodeId part) { return of_peak.contains(part); });
    } else if (uses(of_peak)) {
      of_peak.insert(id);
    }
  }
  return {values.begin(), values.end()};
}

// How two Results become two neighbouring Outputs of up to 16 bits, the first in the low bits.
std::string narrowed_pair(DType dtype, bool rounds) {
  if (rounds && class_of(dtype) == DTypeClass::Float && dtype != DType::F32) {
    return fmt::format("{}<{}>(low, high)", size_of(dtype) == 1 ? "round_codes" : "round_pair",
                       format_name(dtype));
  }
  const auto element = [&](std::string_view value) {
    return rounds ? narrowed(dtype, value) : std::string(value);
  };
  return fmt::format("u{0}({1}) | u32(u{0}({2})) << {0}", size_of(dtype) == 1 ? 8 : 16,
                     element("low"), element("high"));
}

// The index on each of the weights' group axes, of a `group` that is in range.
std::map<int, std::string> group_indices(const Gemm& gemm) {
  std::map<int, std::string> indices;
  int64_t inner = gemm.grouping.count;
  for (const int axis : gemm.grouping.axes) {
    const NodeId extent = gemm.program.tensors[gemm.weights[0].tensor].shape[axis];
    const int64_t size = std::max<int64_t>(*gemm.program.constant(extent), 1);
    inner = std::max<int64_t>(inner / size, 1);
    indices[axis] = fmt::format("i64(u32(group) / {} % {})", inner, size);
  }
  return indices;
}

// A struct of values that one function computes, and another reads from its argument `name`.
struct Record {
  Record(const Program& program, std::span<const NodeId> nodes, Body& writer, Body& reader,
         std::string_view name) {
    for (int count = 0; const NodeId node : nodes) {
      fields += fmt::format(" {} value{};", type_name(program[node].type), count);
      values += writer.value(node) + ", ";
      reader.define(node, fmt::format("{}.value{}", name, count++));
    }
  }

  std::string fields;
  std::string values;
};

}  // namespace

int row_bytes(const Gemm& gemm) { return struct_bytes(gemm.program, row_values(gemm), 4); }

void define_line(const Gemm& gemm, Body& body) {
  body.define_variable(gemm.column, "i64(u32(column))");
  for (const auto& [axis, index] : group_indices(gemm)) {
    body.define(gemm.program[gemm.weights[0].load].operands[axis],
                fmt::format("(u32(group) < {} ? {} : i64(-1))", gemm.grouping.count, index));
  }
}

Body ProductSource::counted(Body result, std::string_view number,
                            std::span<const VarId> variables) {
  std::string rest = fmt::format("u32({})", number);
  for (int i = static_cast<int>(variables.size()) - 1; i >= 0; --i) {
    const VarId variable = variables[i];
    if (i == 0) {
      result.line(fmt::format("const i64 r0 = {};", rest));
    } else {
      const std::string extent = result.value(*gemm_.program.variables[variable].extent);
      result.line(fmt::format("const i64 r{} = {} % u32({});", i, rest, extent));
      rest += fmt::format(" / u32({})", extent);
    }
    result.define_variable(variable, fmt::format("r{}", i));
  }
  return result;
}

void ProductSource::add_method(std::string_view declaration, std::string_view result) {
  members_ += body().method(declaration, result);
}

template <typename Value>
void ProductSource::add_constant(std::string_view type, std::string_view name, const Value& value) {
  declarations_ += fmt::format("  static constexpr {} {} = {};\n", type, name, value);
}

void ProductSource::add_extent(std::string_view name, NodeId extent) {
  Body size = body();
  const std::string value = size.value(extent);
  members_ += size.method(fmt::format("int {}()", name), value);
}

void ProductSource::add_scratch(std::string_view name, TensorId tensor) {
  add_method(fmt::format("i32* {}()", name), arguments_.pointer(tensor, DType::I32));
}

void ProductSource::add_groups() {
  const Program& program = gemm_.program;
  add_constant("int", "kBuckets", gemm_.grouping.buckets());
  Body rows = body();
  std::string count = "1";
  for (const VarId v : gemm_.row_variables)
    count += " * " + rows.value(*program.variables[v].extent);
  members_ += rows.method("int rows()", count);

  Body group = row_body("row");
  group.line("int group = 0;");
  group.line("bool exists = true;");
  const Operand& weights = gemm_.weights[0];
  for (const int axis : gemm_.grouping.axes) {
    const std::string index = group.value(program[weights.load].operands[axis]);
    const int64_t size = *program.constant(program.tensors[weights.tensor].shape[axis]);
    group.line(fmt::format("exists &= within({}, {});", index, size));
    group.line(fmt::format("group = exists ? group * {} + int({}) : {};", size, index,
                           gemm_.grouping.count));
  }
  for (const NodeId condition : gemm_.grouping.conditions) {
    group.line(fmt::format("if (!{}) group = -1;", group.value(condition)));
  }
  members_ += group.method("int group(int row)", "group");
}

void ProductSource::add_product() {
  add_extent("columns", gemm_.columns);
  add_extent("depth", gemm_.depth);
  add_operands();
  if (gemm_.folds()) add_scales();
  add_output();
  add_epilogue();
}

std::string ProductSource::first_element(Body& body, const Operand& operand,
                                         std::map<int, std::string> given) {
  const Program& program = gemm_.program;
  const std::vector<NodeId>& indices = program[operand.load].operands;
  body.define_variable(operand.k, "i64(0)");
  if (operand.block) body.define_variable(*operand.block, "i64(0)");
  const std::string first = given[operand.k_axis] = body.value(indices[operand.k_axis]);
  auto [pointer, test] = body.address(operand.tensor, indices, given);
  // The checker's proof may rest on an `if` around the dot, and a tile computes both its sides.
  const std::string size = body.value(program.tensors[operand.tensor].shape[operand.k_axis]);
  return fmt::format(
      "{}{}within({}, {}) && within({} + (depth() - 1) * i64({}), {})\n"
      "        ? {} : nullptr",
      test, test.empty() ? "" : " && ", first, size, first, operand.k_step, size, pointer);
}

void ProductSource::add_operands() {
  declarations_ += fmt::format("  using Element = {};\n", type_name(gemm_.dtype));
  add_constant("Format", "kFormat", format_name(gemm_.dtype));
  add_constant("int", "kPieceElements", "sizeof(Piece) / sizeof(Element)");
  add_constant("int", "kDots", gemm_.dot_count());
  add_constant("bool", "kInputsAligned", gemm_.input_is_aligned());
  add_constant("bool", "kWeightsAligned", gemm_.weights_are_aligned());
  const auto add_step = [&](std::string_view name, const Operand& operand) {
    add_method(
        fmt::format("i64 {}_step()", name),
        fmt::format("{} * {}", arguments_.stride(operand.tensor, operand.k_axis), operand.k_step));
  };
  add_step("input", gemm_.input);

  Body input = row_body("row");
  const std::string start = first_element(input, gemm_.input);
  members_ += input.method("const Element* input(int row)", start);

  add_constant("bool", "kComputesWeights", gemm_.computes_weights());
  if (gemm_.computes_weights()) {
    members_ += formula_members(gemm_, arguments_);
    return;
  }
  add_step("weight", gemm_.weights[0]);
  Body weights = body();
  weights.define_variable(gemm_.column, "i64(column)");
  weights.line(fmt::format("if (group >= {}) return nullptr;", gemm_.grouping.count));
  const std::string first = first_element(weights, gemm_.weights.front(), group_indices(gemm_));
  if (gemm_.dot_count() == 2) weights.line(fmt::format("if (dot == 0) return {};", first));
  const std::string last = first_element(weights, gemm_.weights.back(), group_indices(gemm_));
  members_ += weights.method("const Element* weights(int dot, int group, int column)", last);
}

void ProductSource::add_scales() {
  const Scaling scaling(gemm_);
  const Program& program = scaling.program;
  add_constant("int", "kBlockUnit", kBlockUnit);
  add_constant("int", "kBlockLength", gemm_.block_length);
  add_constant("int", "kScaleColumns", scaling.columns);
  Body blank(program, arguments_);
  blank.distrust_variables();
  Body accumulate = blank;
  blank.define_variable(scaling.block, "i64(u32(block))");
  Body row = counted(blank, "row", gemm_.row_variables);
  Body column = blank;
  define_line(gemm_, column);

  const Record rows(program, scaling.row_values, row, accumulate, "row");
  const Record columns(program, scaling.column_values, column, accumulate, "column");
  members_ += fmt::format("  struct alignas({}) RowScales {{{} }};\n",
                          struct_alignment(program, scaling.row_values), rows.fields);
  members_ += row.method("RowScales row_scales(int row, int block)", "{" + rows.values + "}");
  members_ += fmt::format("  struct alignas({}) ColumnScales {{{} }};\n",
                          struct_alignment(program, scaling.column_values), columns.fields);
  members_ += column.method("ColumnScales column_scales(int group, int column, int block)",
                            "{" + columns.values + "}");

  std::vector<std::string> totals;
  for (const Scaling::Term& term : scaling.terms) {
    accumulate.define(term.dot, "sum");
    const std::string first = accumulate.value(term.factors[0]);
    totals.push_back(term.factors.size() == 1
                         ? "total + " + first
                         : fmt::format("fused_multiply_add({}, {}, total)", first,
                                       accumulate.value(term.factors[1])));
  }
  members_ += accumulate.method(
      "float accumulate(int dot, float total, float sum, const RowScales& row,\n"
      "                          const ColumnScales& column)",
      fmt::format("dot == 0 ? {} : {}", totals.front(), totals.back()));
}

void ProductSource::add_output() {
  const language::Store& store = gemm_.store;
  const auto axis = std::ranges::find(store.variables, gemm_.column) - store.variables.begin();
  add_method("i64 output_step()", arguments_.stride(store.tensor, static_cast<int>(axis)));

  const auto columns = gemm_.program.constant(gemm_.columns);
  const language::Tensor& tensor = gemm_.program.tensors[store.tensor];
  if (tensor.role == Role::Temporary && gemm_.column == store.variables.back() && columns) {
    add_method("Output* output(int row)",
               fmt::format("{} + u32(row) * u64({})",
                           arguments_.pointer(store.tensor, tensor.dtype), *columns));
    return;
  }
  Body output = row_body("row");
  output.define_variable(gemm_.column, "i64(0)");
  const std::string start = output.address(store.tensor, store.indices).pointer;
  members_ += output.method("Output* output(int row)", start);
}

void ProductSource::add_epilogue() {
  const Program& program = gemm_.program;
  const NodeId result = unrounded(program, gemm_.store);
  const DType dtype = program.tensors[gemm_.store.tensor].dtype;
  const bool rounds = result != gemm_.store.value;
  add_constant("bool", "kOutputAligned", gemm_.output_is_aligned());
  declarations_ += fmt::format(
      "  using Output = {};\n  using Result = {};\n"
      "  DEVICE static Output narrow(Result result) {{ return {}; }}\n"
      "  DEVICE static u32 narrow_pair(Result low, Result high) {{ return {}; }}\n",
      type_name(dtype), type_name(program[result].type),
      rounds ? narrowed(dtype, "result") : "result", narrowed_pair(dtype, rounds));

  Body row = row_body("index");
  Body finish = body();
  const Record record(program, row_values(gemm_), row, finish, "row");
  members_ += fmt::format("  struct Row {{ int index;{} }};\n", record.fields);
  members_ += row.method("Row row(int index)", fmt::format("{{index, {}}}", record.values));

  finish.define_variable(gemm_.column, "i64(column)");
  for (int i = 0; i < gemm_.dot_count(); ++i)
    finish.define(gemm_.products[i], fmt::format("sum{}", i));
  finish.serve_only({&result, 1});
  const std::string value = finish.value(result);
  members_ +=
      finish.method("Result finish(const Row& row, int column, float sum0, float sum1)", value);
}

void ProductSource::add_combine(const Combine& combine) {
  const language::Store& store = combine.store;
  const size_t outer_axes = store.variables.size() - 1;
  Body body = counted(this->body(), "outer", std::span(store.variables).first(outer_axes));
  body.define_variable(store.variables.back(), "i64(column)");
  for (const NodeId load : combine.loads) {
    body.redirect(load, "results", static_cast<int>(outer_axes), "step");
  }
  const std::string value = body.value(store.value);
  body.line(fmt::format("*({}) = {};", body.address(store.tensor, store.indices).pointer, value));
  members_ +=
      body.method("void combine(int outer, int column, const Output* results, int step)", "");
}

void ProductSource::add_quantizer(const Quantizer& quantizer) {
  const Program& program = gemm_.program;
  const auto& [scales, codes] = quantizer;
  Body term = body();
  term.define(codes.member, "result");
  const std::string peak_term = term.value(program[codes.peak].operands[1]);
  members_ += term.method("float peak_term(Output result)", peak_term);

  const NodeId value = unrounded(program, codes.store);
  const DType dtype = program.tensors[codes.store.tensor].dtype;
  Body code = body();
  code.define(*codes.own, "result");
  Body run = body();
  run.define(codes.peak, "peak");
  const Record record(program, run_values(program, codes), run, code, "run");
  members_ += fmt::format("  struct Run {{{} }};\n", record.fields);
  members_ += run.method("Run run(float peak)", fmt::format("{{{}}}", record.values));
  const std::string unrounded_code = code.value(value);
  members_ += code.method(
      fmt::format("{} code(Output result, const Run& run)", type_name(program[value].type)),
      unrounded_code);
  const bool rounds = value != codes.store.value;
  Body pair = body();
  pair.line("const auto low = code(first, run), high = code(second, run);");
  members_ += pair.method("u32 code_pair(Output first, Output second, const Run& run)",
                          narrowed_pair(dtype, rounds));

  const auto place = [&](const language::Store& store, std::string_view last) {
    Body at = counted(body(), "row", std::span(store.variables).first(store.variables.size() - 1));
    at.define_variable(store.variables.back(), std::string(last));
    return at;
  };
  Body row = place(codes.store, "i64(0)");
  const std::string start = row.address(codes.store.tensor, codes.store.indices).pointer;
  members_ += row.method(fmt::format("{}* codes(int row)", type_name(dtype)), start);

  Body scale = place(scales.store, "i64(run)");
  scale.define(scales.peak, "peak");
  const std::string stored = scale.value(scales.store.value);
  scale.line(fmt::format("*({}) = {};",
                         scale.address(scales.store.tensor, scales.store.indices).pointer, stored));
  members_ += scale.method("void store_scale(int row, int run, float peak)", "");
}

std::string ProductSource::text() const {
  std::string fields;
  for (const auto& field : arguments_.fields()) {
    fields += fmt::format("  {} {};\n", field.type, field.name);
  }
  return fmt::format("struct Product {{\n{}\n{}\n{}}};\n", declarations_, fields, members_);
}

}  // namespace isobit::codegen::dot
