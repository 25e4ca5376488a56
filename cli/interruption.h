// Lets a long command keep its finished work when it is asked to stop.
#pragma once

#include <csignal>
#include <functional>
#include <map>
#include <thread>

namespace isobit::cli {

// While one lives, SIGINT, SIGTERM, SIGHUP and SIGPIPE first run `last_words` on a thread of its
// own, whatever the others are doing, and then end the process as usual. A process that is forked
// meanwhile ignores them. Only one may live at a time.
class OnInterruption {
 public:
  explicit OnInterruption(std::function<void()> last_words);
  OnInterruption(const OnInterruption&) = delete;
  ~OnInterruption();

 private:
  std::map<int, struct sigaction> replaced_;
  std::thread waiter_;
};

}  // namespace isobit::cli
