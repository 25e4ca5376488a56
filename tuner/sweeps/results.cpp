#include "tuner/sweeps/results.h"

#include <algorithm>

#include "support/json.h"

namespace isobit {

// NOLINTBEGIN: the library's macros.
NLOHMANN_JSON_SERIALIZE_ENUM(Result::Status, {{Result::Measured, "measured"},
                                              {Result::Cached, "cached"},
                                              {Result::Skipped, "skipped"},
                                              {Result::Failed, "failed"}})
NLOHMANN_JSON_SERIALIZE_ENUM(ErrorKind, {{ErrorKind::Internal, "internal"},
                                         {ErrorKind::Compile, "compile"},
                                         {ErrorKind::Argument, "argument"},
                                         {ErrorKind::Environment, "environment"},
                                         {ErrorKind::OutOfMemory, "out_of_memory"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Trial, schedule, microseconds, fault)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Result, status, error, error_kind, name, sku, schedule, trials,
                                   microseconds, default_microseconds, floor_microseconds,
                                   repetitions, calls_per_repetition, rows, rows_compared,
                                   bits_compared, bits_differing, output_hash, table)
// NOLINTEND

bool Result::has_fault() const {
  return std::ranges::any_of(trials, [](const Trial& trial) { return !trial.fault.empty(); });
}

std::string results_json(std::span<const Result> results) {
  nlohmann::json list = nlohmann::json::array();
  for (const Result& result : results) {
    nlohmann::json& encoded = list.emplace_back(result);
    encoded.erase("table");
    if (result.status == Result::Failed) continue;
    encoded.erase("error");
    encoded.erase("error_kind");
  }
  return json_text({{"version", 1}, {"results", std::move(list)}}, 2) + "\n";
}

namespace tuner {

nlohmann::json encode(const Result& result) { return result; }

Result decode_result(const nlohmann::json& encoded) { return encoded.get<Result>(); }

nlohmann::json encode(const Bindings& bindings) {
  nlohmann::json encoded = nlohmann::json::object();
  for (const auto& [name, size] : bindings.sizes) encoded[name] = size;
  for (const auto& [name, dtype] : bindings.dtypes) encoded[name] = name_of(dtype);
  return encoded;
}

}  // namespace tuner
}  // namespace isobit
