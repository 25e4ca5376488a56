// The isobit command: parses the command line, runs a command, and turns errors into exit statuses.

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cstdio>

#include "command.h"
#include "isobit/system.h"
#include "support/error.h"

namespace isobit::cli {
namespace {

void declare(CLI::App& parser, const Option& option) {
  const bool is_named = option.name.starts_with("--");
  if (is_named && option.value.empty()) {
    parser.add_flag(option.name, option.help)->disable_flag_override();
    return;
  }
  CLI::Option* declared = parser.add_option(option.name == "--out" ? "-o,--out" : option.name);
  declared->description(option.help)->type_name(option.value);
  declared->required(option.count == Option::Required || option.count == Option::OneOrMore);
  if (option.count == Option::Any || option.count == Option::OneOrMore) {
    declared->take_all();
    if (!is_named) declared->expected(1, -1)->allow_extra_args();
  }
}

ExitStatus run(const Command& command, const CLI::App& parser) {
  std::map<std::string, std::vector<std::string>> values;
  for (const Option& option : command.options) {
    values[option.name] = parser.get_option(option.name)->results();
  }
  return command.run(Arguments(std::move(values)));
}

ExitStatus parse_and_run(int argc, char** argv) {
  CLI::App parser("Compiles, tunes and checks kernels whose bits don't depend on the schedule.",
                  "isobit");
  parser.set_version_flag("--version", fmt::format("isobit {}", version()));
  parser.require_subcommand(0, 1);
  for (const auto& [name, command] : commands()) {
    CLI::App& subparser = *parser.add_subcommand(name, command.summary);
    for (const Option& option : command.options) declare(subparser, option);
  }
  try {
    parser.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return parser.exit(error) == 0 ? kFine : kBadInput;
  }
  if (parser.get_subcommands().empty()) {
    fmt::print(stderr, "{}", parser.help());
    return kBadInput;
  }
  const CLI::App& chosen = *parser.get_subcommands().front();
  return run(commands().at(chosen.get_name()), chosen);
}

}  // namespace
}  // namespace isobit::cli

int main(int argc, char** argv) {
  using namespace isobit;
  try {
    const cli::ExitStatus status = cli::parse_and_run(argc, argv);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      fail(ErrorKind::Environment, "the output can't be written");
    }
    return status;
  } catch (const Error& error) {
    fmt::print(stderr, "isobit: {}\n", error.what());
    return cli::status_of(error.kind());
  } catch (const std::bad_alloc&) {
    fmt::print(stderr, "isobit: out of memory\n");
  } catch (const std::exception& error) {
    fmt::print(stderr, "isobit: {}\n", error.what());
  }
  return cli::kEnvironment;
}
