// Evaluates nodes on demand, at the points to which their variables are bound.
//
// Expressions are pure and no load can fault, so evaluating an excluded arm or term costs only
// time, and the evaluator may skip, reuse or repeat any work. One evaluator serves one thread.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "isobit/tensor.h"
#include "language/ir.h"
#include "reference/lanes.h"
#include "support/function_ref.h"
#include "support/target.h"

namespace isobit::reference {

// One call of a program.
struct Call {
  const language::Program& program;
  std::span<const TensorView> tensors;
  std::span<const int64_t> dyn;
  MatrixUnit unit;

  int64_t extent_of(language::VarId variable) const;
};

class Evaluator {
  struct Versioned {
    Lanes lanes;
    int64_t version = -1;
  };

 public:
  // Binds variables until it ends, and then gives them back their old values.
  class Scope {
   public:
    explicit Scope(Evaluator& evaluator) : evaluator_(evaluator) {}
    Scope(const Scope&) = delete;
    ~Scope();

    void bind(language::VarId variable, Lanes lanes);

   private:
    Evaluator& evaluator_;
    std::vector<std::pair<language::VarId, Versioned>> shadowed_;
  };

  explicit Evaluator(const Call& call);

  // The node's free variables must be bound to rows that are uniform or of one size.
  Lanes evaluate(language::NodeId id);
  std::vector<Lanes> evaluate(std::span<const language::NodeId> ids);

  // In the first lane.
  Word value_of(language::VarId variable) const { return variables_[variable].lanes[0]; }

  // Changes whenever one of the node's free variables does.
  int64_t version_of(language::NodeId id) const;

  // The `top` that the node stands for, or null.
  const language::Selection* selection_at(language::NodeId id) const;

  // Binds a Loop's variables for each of its turns, and calls `visit`. Its bounds must be uniform.
  // Returns the carries' last values. Those that `is_needed` rejects keep 0.
  std::vector<Lanes> run_turns(const language::Node& loop,
                               FunctionRef<bool(language::VarId)> is_needed,
                               FunctionRef<void()> visit);

  // Call it between the rows of a store. It frees what was remembered, if that has grown large.
  void forget_if_full();

 private:
  // For each lane, or once for all, the address of a Dot operand's adjacent elements.
  struct OperandRows {
    std::vector<const void*> rows;
    std::vector<std::byte> storage;
  };

  // Values, each under the node or the let that has it and all else that decides it.
  struct Memo {
    std::map<std::vector<Word>, Lanes> values;
    size_t words = 0;

    Lanes find(std::vector<Word> key, FunctionRef<Lanes()> compute);
  };

  // What decides a reduction's value: loaded indices, and the variables that it uses otherwise.
  struct Inputs {
    std::vector<language::NodeId> nodes;
    bool is_long = false;  // Enough to be worth remembering.
  };

  bool reduces(language::NodeId id) const;
  Lanes compute(language::NodeId id);
  Lanes select(const language::Node& node);
  Lanes run_let(const language::Let& let, std::span<const Lanes> arguments);

  // In remembering.cpp.
  Lanes remember(std::vector<Word> key, FunctionRef<Lanes()> compute);
  Lanes call_let(const language::Node& node);
  Lanes look_up_let(int64_t id, std::span<const Lanes> arguments);
  const Inputs& inputs_of(language::NodeId reduction);
  Lanes recall_reduction(language::NodeId id);
  Lanes find_top(const language::Selection& selection);

  // In loops.cpp.
  std::vector<Lanes> run_loop(language::NodeId id);

  // In reductions.cpp.
  Lanes run_reduction(language::NodeId id);
  Lanes ranking(const language::Contest& contest);
  int lanes_of(language::NodeId id) const;
  bool repeats_previous_lane(language::NodeId id, int lane) const;
  void bind_lane(Scope& scope, language::NodeId id, int lane);
  Lanes terms_at(const language::Node& reduction, Lanes positions);
  Lanes reduce_term_by_term(language::NodeId id);
  Lanes reduce_lane_by_lane(language::NodeId id);
  std::array<Lanes, 3> fold_terms_at(const language::Node& fold, Lanes positions);
  Lanes fold(language::NodeId id);
  Lanes dot(const language::Node& node);
  std::optional<int64_t> unmasked_length(const language::Node& dot);
  OperandRows operand_rows(language::NodeId id, language::VarId variable, int64_t length);
  void write_formula(const TensorView& copy, language::NodeId id, language::VarId variable,
                     int64_t first_lane, int64_t last_lane) const;
  std::optional<OperandRows> rows_in_place(const language::Node& load, language::VarId variable,
                                           int64_t length);
  std::optional<OperandRows> rows_gathered(language::NodeId id, language::VarId variable,
                                           int64_t length);

  const Call& call_;
  const language::Program& program_;
  std::vector<Versioned> variables_;
  std::vector<Versioned> values_;                                     // The latest of each node.
  std::unordered_map<language::NodeId, std::vector<Lanes>> results_;  // The latest of each Loop.
  int64_t clock_ = 0;

  std::vector<bool> let_reduces_;  // Such lets are worth remembering.
  std::unordered_map<language::NodeId, const language::Selection*> selections_;
  std::unordered_map<language::NodeId, Inputs> inputs_;

  Memo remembered_;
  // Rows of the lets whose calls multiply. These are never dropped in the middle of a store's row.
  Memo let_rows_;
  size_t words_before_row_ = 0;
  size_t most_words_in_row_ = 0;
};

}  // namespace isobit::reference
