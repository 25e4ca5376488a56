// A progress bar on standard error, drawn only if that is a terminal.
#pragma once

#include <cstddef>
#include <string_view>

namespace isobit::cli {

class ProgressBar {
 public:
  explicit ProgressBar(size_t total) : total_(total) {}
  ProgressBar(const ProgressBar&) = delete;
  ~ProgressBar() { erase(); }

  static bool is_visible();

  void show(std::string_view activity);
  // Both clear the line for other output.
  void finish_one();
  void erase();

 private:
  size_t total_;
  size_t done_ = 0;
  bool is_drawn_ = false;
};

}  // namespace isobit::cli
