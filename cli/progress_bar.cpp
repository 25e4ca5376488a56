#include "progress_bar.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <utility>

#include "support/environment.h"

namespace isobit::cli {

bool ProgressBar::is_visible() {
  return isatty(STDERR_FILENO) != 0 && text_variable("TERM") != "dumb";
}

void ProgressBar::show(std::string_view activity) {
  constexpr size_t kWidth = 20;
  const std::string line =
      fmt::format("[{:{}}] {}/{} {}", std::string(kWidth * done_ / total_, '#'), kWidth, done_,
                  total_, activity);
  // A line that wraps can't be drawn over.
  winsize window{};
  ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
  fmt::print(stderr, "\r{}\x1b[K", line.substr(0, window.ws_col > 0 ? window.ws_col - 1 : 79));
  is_drawn_ = true;
}

void ProgressBar::finish_one() {
  ++done_;
  erase();
}

void ProgressBar::erase() {
  if (std::exchange(is_drawn_, false)) std::fputs("\r\x1b[K", stderr);
}

}  // namespace isobit::cli
