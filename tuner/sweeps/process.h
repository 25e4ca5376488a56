// A forked child, and the lines of text that it exchanges with its parent.
#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>

namespace isobit::tuner {

// One end of a connection. It owns the descriptor.
class Channel {
 public:
  explicit Channel(int descriptor) : descriptor_(descriptor) {}
  Channel(const Channel&) = delete;
  ~Channel();

  int descriptor() const { return descriptor_; }

  // A line that nobody is left to read is dropped.
  void send(std::string line) const;
  // Waits for a line. Nothing means that the other end is gone.
  std::optional<std::string> receive();
  // Whether a line has already been read from the descriptor, so that poll() wouldn't show it.
  bool has_line() const { return buffer_.find('\n') != std::string::npos; }

 private:
  int descriptor_;
  std::string buffer_;
};

// The child ends when `main` returns, when this object goes, or when the parent dies.
class ChildProcess {
 public:
  explicit ChildProcess(const std::function<void(Channel& parent)>& main);
  ChildProcess(const ChildProcess&) = delete;
  ~ChildProcess() { end(); }

  Channel& channel() { return *channel_; }

  // Kills it if it still runs, and says how it ended: "Segmentation fault".
  std::string end();

 private:
  pid_t id_ = -1;
  std::optional<Channel> channel_;
};

}  // namespace isobit::tuner
