// Loads a HostObject into this process.
#pragma once

#include <memory>
#include <string_view>

namespace isobit::codegen {

class HostModule {
 public:
  HostModule(std::string_view object, std::string_view symbol);
  ~HostModule();

  // A HostFunction or an EmulatedFunction, valid while the module lives.
  void* function() const { return function_; }

 private:
  struct State;
  std::unique_ptr<State> state_;
  void* function_ = nullptr;
};

}  // namespace isobit::codegen
