#include "language/parser.h"

#include <algorithm>
#include <utility>

#include "isobit/tensor.h"
#include "language/builtins.h"
#include "language/lexer.h"
#include "language/limits.h"
#include "language/precedence.h"
#include "support/error.h"

namespace isobit::language {
namespace {

constexpr std::string_view kKernelForm = "write kernel name<F>(x: F[N]) -> (y: F[N]) { ... }";
constexpr std::string_view kVariantForm = "write kernel name = other(option = value, ...)";
constexpr std::string_view kOptionForm = "write option name = default, or let name = value";
constexpr std::string_view kParameterForm = "write a parameter as name: dtype[sizes]";
constexpr std::string_view kFunctionForm =
    "write fn name(x) = value, or fn name(x) { let y = ... return value }";
constexpr std::string_view kStatementForm =
    "a kernel holds lets, as in let a[i] = ..., and stores, as in y[i] = ...";
constexpr std::string_view kIfForm = "write if condition then value else value";
constexpr std::string_view kReduceForm =
    "write sum(k: term), sum(k < N where condition: term), dot(k: a, b) or top(j, k: score)";
constexpr std::string_view kBlockForm =
    "write { let a = 0.0  for first <= i < last { a = a + x[i] }  return a }";
constexpr std::string_view kSliceForm =
    "to slice other indices, name them first: let part[t, i] = x[t, D + i], then part[t, :]";

class Parser {
 public:
  explicit Parser(const Source& source) : source_(source), tokens_(tokenize(source)) {}

  FileSyntax file() {
    FileSyntax file;
    while (peek().kind != Token::End) {
      const Span start = peek().span;
      if (accept("fn")) {
        file.functions.push_back(function(start));
      } else if (accept("kernel")) {
        file.kernels.push_back(kernel(start));
      } else if (accept("import")) {
        file.imports.push_back(identifier("write import name, as in import blocks"));
      } else {
        expected("`kernel` or `fn`", kKernelForm);
      }
    }
    return file;
  }

 private:
  const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
  }

  bool accept(std::string_view text) {
    if (peek().text != text) return false;
    ++next_;
    return true;
  }

  [[noreturn]] void expected(std::string_view what, std::string_view remedy) const {
    const Token& token = peek();
    const std::string found =
        token.kind == Token::End
            ? "the end of the text"
            : fmt::format("{}`{}`", token.kind == Token::Keyword ? "the keyword " : "", token.text);
    fail_at(source_, token.span, fmt::format("expected {}, but found {}", what, found), remedy);
  }

  void expect(std::string_view text, std::string_view remedy) {
    if (!accept(text)) expected(fmt::format("`{}`", text), remedy);
  }

  Identifier identifier(std::string_view remedy) {
    if (peek().kind != Token::Name) expected("a name", remedy);
    const Token& token = tokens_[next_++];
    return {std::string(token.text), token.span};
  }

  // From `start` to the last token read.
  Span since(Span start) const {
    const Span last = tokens_[next_ - 1].span;
    return {start.offset, last.offset + last.length - start.offset};
  }

  // Items between commas, up to and including `close`. Returns whether a comma follows the last.
  template <typename Item>
  bool list(std::string_view close, const Item& item) {
    bool comma = false;
    while (!accept(close)) {
      item();
      comma = accept(",");
      if (!comma && peek().text != close) {
        expected(fmt::format("`,` or `{}`", close), "separate the items and close the list");
      }
    }
    return comma;
  }

  std::vector<Identifier> identifiers(std::string_view close, std::string_view remedy) {
    std::vector<Identifier> names;
    list(close, [&] { names.push_back(identifier(remedy)); });
    return names;
  }

  // Declarations.

  FunctionSyntax function(Span start) {
    FunctionSyntax function{identifier(kFunctionForm)};
    expect("(", kFunctionForm);
    list(")", [&] { function.parameters.push_back(formal()); });
    const bool block = accept("{");
    while (block && accept("let")) function.locals.push_back(let(kFunctionForm));
    expect(block ? "return" : "=", kFunctionForm);
    function.result = expression();
    accept(";");
    if (block) expect("}", kFunctionForm);
    function.text = since(start);
    return function;
  }

  Formal formal() {
    Formal formal{identifier(kFunctionForm)};
    formal.kind = accept("[") ? Formal::Indexed : accept("(") ? Formal::Function : Formal::Scalar;
    if (formal.kind == Formal::Scalar) return formal;
    formal.arity = identifiers(formal.kind == Formal::Indexed ? "]" : ")", kFunctionForm).size();
    return formal;
  }

  KernelSyntax kernel(Span start) {
    KernelSyntax kernel{identifier(kKernelForm)};
    kernel.summary = comment_above(source_, kernel.name.span);
    if (accept("=")) {
      kernel.base = identifier(kVariantForm);
      expect("(", kVariantForm);
      list(")", [&] { kernel.settings.push_back(setting(kVariantForm)); });
    } else {
      signature(kernel);
      expect("{", kKernelForm);
      while (!accept("}")) statement(kernel);
    }
    kernel.text = since(start);
    return kernel;
  }

  void signature(KernelSyntax& kernel) {
    in_signature_ = true;
    if (accept("<")) {
      kernel.generics_end_in_comma = list(">", [&] { kernel.generics.push_back(size_name()); });
    }
    expect("(", kKernelForm);
    kernel.inputs_end_in_comma = list(")", [&] { kernel.parameters.push_back(input()); });
    if (accept("->")) {
      expect("(", kKernelForm);
      list(")", [&] { kernel.parameters.push_back(parameter(Role::Output)); });
    }
    check_count(source_, kernel.parameters.size(), kMaxParameters, kernel.name.span, "parameters");
    while (peek().text == "option" || peek().text == "let") {
      const bool is_let = tokens_[next_++].text == "let";
      kernel.options.push_back(setting(kOptionForm));
      kernel.options.back().is_let = is_let;
    }
    check_count(source_, kernel.options.size(), kMaxParameters, kernel.name.span, "options");
    for (bool more = accept("requires"); more; more = accept(",") || accept("requires")) {
      kernel.requirements.push_back(expression());
    }
    refuse_late_option();
    kernel.declaration = since(kernel.name.span);
    in_signature_ = false;
  }

  void refuse_late_option() const {
    if (peek().text != "option" || peek(1).kind != Token::Name) return;
    fail_at(source_, peek().span, "an option can't be declared here",
            "put it after the kernel's outputs, before `requires` and `{`");
  }

  Identifier size_name() {
    const bool dyn = peek().text == "dyn";
    if (dyn && !in_signature_) {
      fail_at(source_, peek().span, "`dyn` belongs in a kernel's signature", "remove it here");
    }
    accept("dyn");
    Identifier name = identifier(dyn ? "write `dyn` just before a size's name" : kKernelForm);
    name.is_dyn = dyn;
    return name;
  }

  // `optional` and `packed` are no keywords: only another name after one gives it a meaning.
  ParameterSyntax input() {
    const bool is_optional = peek(1).kind == Token::Name && accept("optional");
    const bool is_packed = peek(1).text != ":" && accept("packed");
    ParameterSyntax input = parameter(accept("inout") ? Role::InOut : Role::Input);
    input.is_packed = is_packed;
    input.is_optional = is_optional;
    return input;
  }

  ParameterSyntax parameter(Role role) {
    ParameterSyntax parameter{identifier(kParameterForm), role};
    expect(":", kParameterForm);
    if (peek().text == "if") {
      parameter.type = expression();
    } else {
      const Identifier type = identifier(kParameterForm);
      parameter.type = {accept("[") ? Expr::Index : Expr::Name, type.text, type.span};
      if (parameter.type.kind == Expr::Index) parameter.type.operands = expressions("]");
    }
    return parameter;
  }

  Setting setting(std::string_view remedy) {
    Setting setting{identifier(remedy)};
    expect("=", remedy);
    const Span start = peek().span;
    const bool is_list = !in_signature_ && accept("[");
    setting.value = is_list ? node(Expr::List, "", start, expressions("]")) : expression();
    return setting;
  }

  LetSyntax let(std::string_view remedy) {
    LetSyntax let{identifier(remedy)};
    if (accept("[")) let.parameters = identifiers("]", remedy);
    check_count(source_, let.parameters.size(), kMaxRank, let.name.span, "axes");
    expect("=", remedy);
    let.body = expression();
    let.has_semicolon = accept(";");
    return let;
  }

  void statement(KernelSyntax& kernel) {
    const Span start = peek().span;
    if (accept("let")) return kernel.lets.push_back(let(kStatementForm));
    if (accept("fn")) return kernel.functions.push_back(function(start));
    refuse_late_option();
    if (peek().kind != Token::Name) expected("a let, a store or `}`", kStatementForm);
    const Identifier name = identifier(kStatementForm);
    StoreSyntax store{.lets_above = kernel.lets.size()};
    store.target = node(Expr::Index, name.text, name.span, accept("[") ? indices() : operands());
    if (store.target.has_hole) {
      fail_at(source_, store.target.span, "a slice can't be written",
              "name each index, as in y[t, h] = x[t, h]");
    }
    expect("=", kStatementForm);
    store.value = expression();
    if (accept("where")) store.condition = expression();
    store.has_semicolon = accept(";");
    kernel.stores.push_back(std::move(store));
  }

  // Expressions.

  template <typename... Exprs>
  static std::vector<Expr> operands(Exprs... exprs) {
    std::vector<Expr> result;
    (result.push_back(std::move(exprs)), ...);
    return result;
  }

  void check_nesting(int depth, Span span) const {
    if (depth <= kMaxNesting) return;
    fail_at(source_, span, fmt::format("this expression nests more than {} deep", kMaxNesting),
            "name its parts with `let`, or write a long chain as a reduction");
  }

  Expr node(Expr::Kind kind, std::string_view text, Span start, std::vector<Expr> parts) const {
    Expr expr{kind, std::string(text), since(start), std::move(parts)};
    for (const Expr& operand : expr.operands) {
      expr.depth = std::max(expr.depth, operand.depth + 1);
      expr.has_hole |= operand.has_hole;
    }
    check_nesting(expr.depth, tokens_[next_ - 1].span);
    return expr;
  }

  std::vector<Expr> expressions(std::string_view close) {
    std::vector<Expr> items;
    list(close, [&] { items.push_back(expression()); });
    return items;
  }

  std::vector<Expr> indices() {
    std::vector<Expr> items;
    ++open_indices_;
    list("]", [&] {
      const Span span = peek().span;
      items.push_back(accept(":") ? Expr{.kind = Expr::Hole, .span = span, .has_hole = true}
                                  : expression());
      const bool goes_on = peek().kind == Token::Name || peek().kind == Token::Integer ||
                           precedence_of(peek().text).has_value();
      const bool is_hole = items.back().kind == Expr::Hole;
      if (peek().text == ":" || (is_hole && goes_on)) refuse_partial_slice();
    });
    --open_indices_;
    return items;
  }

  [[noreturn]] void refuse_partial_slice() const {
    fail_at(source_, peek().span, "a `:` must be a whole index", kSliceForm);
  }

  // An expression whose operators bind at least as tightly as `loosest`.
  Expr expression(int loosest = Or) {
    const Span start = peek().span;
    check_nesting(++nesting_, start);
    Expr left = operand();
    std::optional<Precedence> previous;
    for (auto level = precedence_of(peek().text); level && *level >= loosest;
         level = precedence_of(peek().text)) {
      const Span before = tokens_[next_ - 1].span;
      const Token& symbol = tokens_[next_++];
      if (level == Compare && previous == Compare) {
        fail_at(source_, symbol.span, "comparisons don't chain", "write a <= b and b < c");
      }
      left =
          node(Expr::Binary, symbol.text, start, operands(std::move(left), expression(*level + 1)));
      left.is_tight = symbol.span.offset == before.offset + before.length;
      previous = level;
    }
    --nesting_;
    return left;
  }

  Expr operand() {
    const Token& token = peek();
    if (token.kind == Token::Name || token.text == "dyn") return named();
    if (token.kind == Token::Integer) return literal(Expr::Integer, token.value);
    if (token.kind == Token::Float) return literal(Expr::Float, token.value);
    if (token.text == "true" || token.text == "false") {
      return literal(Expr::Bool, token.text == "true");
    }
    if (accept("not") || accept("-") || accept("~")) {
      return node(Expr::Unary, token.text, token.span,
                  operands(expression(token.text == "not" ? Not : Sign)));
    }
    if (accept("if")) return conditional(token.span);
    if (!in_signature_ && accept("{")) return block(token.span);
    if (token.text == ":" && open_indices_ > 0) refuse_partial_slice();
    if (!accept("(")) expected("a value", "write a number, a name, an element or a call");
    Expr inner = expression();
    expect(")", "close the bracket");
    ++inner.brackets;
    return inner;
  }

  Expr literal(Expr::Kind kind, int64_t value) {
    const Token& token = tokens_[next_++];
    return {.kind = kind, .text = std::string(token.text), .span = token.span, .value = value};
  }

  Expr conditional(Span start) {
    std::vector<Expr> parts = operands(expression());
    expect("then", kIfForm);
    parts.push_back(expression());
    expect("else", kIfForm);
    parts.push_back(expression());
    return node(Expr::If, "if", start, std::move(parts));
  }

  Expr block(Span start) {
    std::vector<Expr> parts;
    while (!accept("return")) parts.push_back(block_statement());
    parts.push_back(expression());
    accept(";");
    expect("}", kBlockForm);
    return node(Expr::Block, "", start, std::move(parts));
  }

  // `for` is no keyword: before `=` it is a name.
  Expr block_statement() {
    if (peek(1).text != "=" && accept("for")) return loop();
    const Expr::Kind kind = accept("let") ? Expr::Define : Expr::Assign;
    const Identifier name = identifier(kBlockForm);
    expect("=", kBlockForm);
    Expr statement = node(kind, name.text, name.span, operands(expression()));
    statement.span = name.span;
    accept(";");
    return statement;
  }

  Expr loop() {
    check_nesting(++nesting_, peek().span);
    std::vector<Expr> parts(Expr::Statements);
    if (peek(1).text != "<") {
      parts[Expr::First] = expression(BitOr);
      expect("<=", kBlockForm);
    }
    const Identifier name = identifier(kBlockForm);
    expect("<", kBlockForm);
    parts[Expr::Last] = expression(BitOr);
    expect("{", kBlockForm);
    while (!accept("}")) parts.push_back(block_statement());
    --nesting_;
    Expr statement = node(Expr::For, name.text, name.span, std::move(parts));
    statement.span = name.span;
    return statement;
  }

  Expr named() {
    const Identifier name = size_name();
    if (accept("[")) return node(Expr::Index, name.text, name.span, indices());
    if (!accept("(")) {
      return {.kind = Expr::Name, .text = name.text, .span = name.span, .is_dyn = name.is_dyn};
    }
    if (starts_reduction(name.text)) return reduction(name);
    return node(Expr::Call, name.text, name.span, expressions(")"));
  }

  // `max` and `min` are also functions of two values.
  bool starts_reduction(std::string_view name) const {
    if (name != "max" && name != "min") return names_reduction(name);
    const std::string_view after = peek(1).text;
    return peek().kind == Token::Name && (after == ":" || after == "<" || after == "where");
  }

  Expr reduction(const Identifier& name) {
    std::vector<Expr> parts(Expr::Start + 1);
    if (name.text == "top") {
      parts[Expr::Rank] = expression();
      expect(",", kReduceForm);
    }
    const Identifier variable = identifier(kReduceForm);
    parts[Expr::Variable] = {Expr::Name, variable.text, variable.span};
    if (accept("<")) parts[Expr::Extent] = expression(BitOr);
    if (accept("where")) parts[Expr::Condition] = expression();
    if (name.text == "dot" && accept("from")) parts[Expr::Start] = expression();
    expect(":", kReduceForm);
    parts[Expr::Term] = expression();
    if (name.text == "dot" || (name.text == "fold" && peek().text == ",")) {
      expect(",", kReduceForm);
      parts[Expr::SecondTerm] = expression();
    }
    expect(")", kReduceForm);
    return node(Expr::Reduce, name.text, name.span, std::move(parts));
  }

  const Source& source_;
  std::vector<Token> tokens_;
  size_t next_ = 0;
  int nesting_ = 0;
  int open_indices_ = 0;
  bool in_signature_ = false;
};

}  // namespace

FileSyntax parse_file(const Source& source) { return Parser(source).file(); }

}  // namespace isobit::language
