// How a command declares itself and reads its options. Each lives in NAME_command.cpp; main.cpp
// alone knows the parser.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "isobit/error.h"

namespace isobit::cli {

enum ExitStatus { kFine = 0, kMismatch = 1, kBadInput = 2, kEnvironment = 3 };

inline ExitStatus status_of(ErrorKind kind) {
  return kind == ErrorKind::Compile || kind == ErrorKind::Argument ? kBadInput : kEnvironment;
}

struct Option {
  enum Count { Optional, Required, Any, OneOrMore };

  std::string name;   // "--set", or "KERNEL" for a positional one. "--out" is also -o.
  std::string value;  // What the help calls its value. A "--" option with none is a flag.
  std::string help;
  Count count = Optional;
};

inline Option json_option() { return {"--json", "", "Print JSON"}; }

// What the command line gave for each option, by the option's name.
class Arguments {
 public:
  explicit Arguments(std::map<std::string, std::vector<std::string>> values)
      : values_(std::move(values)) {}

  bool has(const std::string& name) const { return !list(name).empty(); }
  const std::vector<std::string>& list(const std::string& name) const;
  // Empty if it wasn't given.
  std::string text(const std::string& name) const;
  // These two throw if the value isn't a positive number. Seconds may be written 90, 90s, 5m or 2h.
  std::optional<int64_t> count(const std::string& name) const;
  std::optional<double> seconds(const std::string& name) const;

 private:
  std::map<std::string, std::vector<std::string>> values_;
};

struct Command {
  std::string name;
  std::string summary;
  std::vector<Option> options;
  ExitStatus (*run)(const Arguments& arguments);  // An isobit::Error becomes status 2 or 3.
};

std::map<std::string, Command>& commands();

// A constant of this type adds its command to the program.
struct Registration {
  explicit Registration(const Command& command) { commands().emplace(command.name, command); }
};

}  // namespace isobit::cli
