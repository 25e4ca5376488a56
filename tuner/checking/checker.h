// Compares every bit that a schedule writes with the reference. Where the reference would take too
// long it computes a sample of rows, and the schedules must agree with one another on the rest.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "tuner/checking/fixture.h"
#include "tuner/checking/instruments.h"

namespace isobit::tuner {

struct Verdict {
  std::string fault;  // Empty if the outputs are right.
  int64_t bits_differing = 0;
  // The fault is that of all the schedules accepted so far, in a row outside the first sample.
  bool blames_earlier = false;
};

class Checker {
 public:
  // Runs the reference, for about `evaluations` of the IR's nodes.
  Checker(const Fixture& fixture, Instruments& instruments, double evaluations);

  // How much of the reference's sample arithmetic has made NaN or infinite, which a wrong schedule
  // may well do too: the greatest and the least share of any one output.
  struct Spoilage {
    double worst = 0;
    double least = 0;
    std::string output;  // The worst one.
  };
  Spoilage spoilage() const;

  // Judges what the fixture's last run left in its outputs.
  Verdict judge();

  // Fills in how much was compared, and the hash of the accepted outputs.
  void report(Result& result) const;

 private:
  struct Output {
    size_t parameter;
    bool merges_nans;
    std::set<int64_t> rows;  // The sample.
  };
  using Values = std::vector<HostTensor>;  // One for each Output.

  void compute_reference();
  std::vector<int64_t> fingerprint() const;
  Values download_outputs() const;
  // Adds rows on which these differ from the accepted values to the sample. False if there is none.
  bool sample_disagreements(const Values& actual);
  Verdict compare(const Values& actual) const;

  const Fixture& fixture_;
  Instruments& instruments_;
  std::vector<Output> outputs_;
  Values expected_;
  Values accepted_;
  std::vector<int64_t> accepted_fingerprint_;
};

}  // namespace isobit::tuner
