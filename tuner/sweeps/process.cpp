#include "tuner/sweeps/process.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "support/error.h"

namespace isobit::tuner {
namespace {

// Neither an exception nor the parent's exit handlers may run on in the child.
[[noreturn]] void run_child(pid_t parent, int descriptor,
                            const std::function<void(Channel&)>& main) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Channel channel(descriptor);
  if (getppid() == parent) main(channel);
  _exit(0);
}

}  // namespace

Channel::~Channel() { close(descriptor_); }

void Channel::send(std::string line) const {
  line += '\n';
  for (size_t done = 0; done < line.size();) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(::send(descriptor_, &line[done], line.size() - done, MSG_NOSIGNAL));
    if (count < 0) return;
    done += count;
  }
}

std::optional<std::string> Channel::receive() {
  while (!has_line()) {
    std::array<char, 16384> chunk;
    const ssize_t count = TEMP_FAILURE_RETRY(read(descriptor_, chunk.data(), chunk.size()));
    if (count <= 0) return std::nullopt;
    buffer_.append(chunk.data(), count);
  }
  std::string line = buffer_.substr(0, buffer_.find('\n'));
  buffer_.erase(0, line.size() + 1);
  return line;
}

ChildProcess::ChildProcess(const std::function<void(Channel&)>& main) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail(ErrorKind::Environment, "can't connect to a worker process: {}", std::strerror(errno));
  }
  channel_.emplace(ends[0]);
  const Channel childs_end(ends[1]);
  const pid_t parent = getpid();
  id_ = fork();
  if (id_ < 0) {
    fail(ErrorKind::Environment, "can't start a worker process: {}", std::strerror(errno));
  }
  if (id_ == 0) {
    channel_.reset();
    run_child(parent, ends[1], main);
  }
}

std::string ChildProcess::end() {
  if (id_ < 0) return {};
  kill(id_, SIGKILL);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(id_, &status, 0));
  id_ = -1;
  if (WIFSIGNALED(status)) return strsignal(WTERMSIG(status));
  return fmt::format("exit status {}", WEXITSTATUS(status));
}

}  // namespace isobit::tuner
