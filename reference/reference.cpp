#include "reference/reference.h"

#include <algorithm>
#include <list>
#include <mutex>

#include "reference/evaluator.h"
#include "reference/memory.h"
#include "reference/old_values.h"
#include "support/arithmetic.h"
#include "support/error.h"
#include "support/thread_pool.h"

namespace isobit::reference {
namespace {

using language::Store;

// The points of a store, in lexicographic order, as rows along its last variable.
class Points {
 public:
  // `sample` lists the values of the first variable, unless it is null.
  Points(const Call& call, const Store& store, const std::vector<int64_t>* sample)
      : variables_(store.variables), sample_(sample) {
    for (const language::VarId variable : variables_) extents_.push_back(call.extent_of(variable));
    if (sample && !extents_.empty()) extents_[0] = std::ssize(*sample);
  }

  int64_t rows_per_line() const {
    return extents_.empty() ? 1 : ceil_div(extents_.back(), kMaxLanes);
  }

  int64_t rows() const {
    int64_t rows = rows_per_line();
    for (size_t axis = 0; axis + 1 < extents_.size(); ++axis) rows *= extents_[axis];
    return rows;
  }

  void bind_row(Evaluator::Scope& scope, int64_t row) const {
    int64_t line = row / rows_per_line();
    for (size_t axis = extents_.size(); axis-- > 0;) {
      const bool last = axis + 1 == extents_.size();
      Lanes lanes = last ? Lanes::counting(row % rows_per_line() * kMaxLanes, extents_[axis])
                         : Lanes(line % extents_[axis]);
      if (!last) line /= extents_[axis];
      if (axis == 0 && sample_) {
        for (Word& position : lanes) position = (*sample_)[position];
      }
      scope.bind(variables_[axis], std::move(lanes));
    }
  }

 private:
  const std::vector<language::VarId>& variables_;
  const std::vector<int64_t>* sample_;
  std::vector<int64_t> extents_;
};

// Lends each thread an evaluator that an earlier task has used, with all that it remembers.
class Evaluators {
 public:
  explicit Evaluators(const Call& call) : call_(call) {}

  void lend(FunctionRef<void(Evaluator&)> task) {
    std::list<Evaluator> own;
    std::unique_lock lock(mutex_);
    if (!idle_.empty()) own.splice(own.end(), idle_, idle_.begin());
    lock.unlock();
    task(own.empty() ? own.emplace_back(call_) : own.front());
    lock.lock();
    idle_.splice(idle_.begin(), own);
  }

 private:
  const Call& call_;
  std::mutex mutex_;
  std::list<Evaluator> idle_;
};

void run_rows(const TensorView& tensor, Evaluator& evaluator, const Store& target,
              const Points& points, int64_t first, int64_t last) {
  for (int64_t row = first; row < last; ++row) {
    evaluator.forget_if_full();
    Evaluator::Scope scope(evaluator);
    points.bind_row(scope, row);
    const Lanes conditions = evaluator.evaluate(target.condition);
    if (conditions.none()) continue;
    store(tensor, locate(tensor, evaluator.evaluate(target.indices)), conditions,
          evaluator.evaluate(target.value));
  }
}

// One thread writes a whole scatter in order, so that the highest point wins. Otherwise it takes a
// line, if that is short, for a line's rows share their reductions.
void run_store(const Call& call, const Store& store, const TensorView& tensor,
               const std::vector<int64_t>* sample) {
  constexpr int64_t kLongestLine = 64;
  const bool scatter = is_scatter(call.program, store);
  const Points points(call, store, scatter ? nullptr : sample);
  if (points.rows() == 0) return;
  const int64_t task = scatter ? points.rows() : std::min(points.rows_per_line(), kLongestLine);
  Evaluators evaluators(call);
  parallel_for(ceil_div(points.rows(), task), 1, [&](int64_t first, int64_t last) {
    evaluators.lend([&](Evaluator& evaluator) {
      run_rows(tensor, evaluator, store, points, first * task,
               std::min(last * task, points.rows()));
    });
  });
}

// A row that ran twice would update an inout twice.
std::vector<int64_t> distinct(std::vector<int64_t> rows) {
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  return rows;
}

}  // namespace

void interpret(const language::Program& program, std::span<const TensorView> tensors,
               std::span<const int64_t> dyn, const Options& options) {
  ISOBIT_ASSERT(tensors.size() == program.tensors.size());
  ISOBIT_ASSERT(dyn.size() == program.dyn_sizes.size());
  if (options.check_indices) check_indices(program, tensors, dyn, options.unit);
  const OldValues old(program, tensors);
  const Call call{program, old.views(), dyn, options.unit};
  for (const Store& store : program.stores) {
    if (store.tensor < std::ssize(options.rows) && options.rows[store.tensor]) {
      const std::vector<int64_t> sample = distinct(*options.rows[store.tensor]);
      run_store(call, store, tensors[store.tensor], &sample);
    } else {
      run_store(call, store, tensors[store.tensor], nullptr);
    }
  }
}

}  // namespace isobit::reference
