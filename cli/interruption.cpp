#include "interruption.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

namespace isobit::cli {
namespace {

sem_t news;
std::atomic<int> received = 0;

void on_signal(int number) {
  int none = 0;
  received.compare_exchange_strong(none, number);
  sem_post(&news);
}

void wait_for_signal(const std::function<void()>& last_words) {
  TEMP_FAILURE_RETRY(sem_wait(&news));
  if (received == 0) return;
  try {
    last_words();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "isobit: %s\n", error.what());
  }
  // A shell stops a script only if the command dies of the signal.
  std::signal(received, SIG_DFL);
  kill(getpid(), received);
}

}  // namespace

OnInterruption::OnInterruption(std::function<void()> last_words) {
  sem_init(&news, 0, 0);
  waiter_ = std::thread(wait_for_signal, std::move(last_words));
  struct sigaction ours{};
  ours.sa_handler = on_signal;
  ours.sa_flags = SA_RESTART;
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    sigaction(number, nullptr, &replaced_[number]);
    // What nohup has turned off stays off.
    if (replaced_[number].sa_handler != SIG_IGN) sigaction(number, &ours, nullptr);
  }
}

OnInterruption::~OnInterruption() {
  for (const auto& [number, action] : replaced_) sigaction(number, &action, nullptr);
  sem_post(&news);
  waiter_.join();
}

}  // namespace isobit::cli
