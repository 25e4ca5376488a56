#include "codegen/schedule.h"

#include <utility>

#include "support/error.h"
#include "support/text.h"

namespace isobit::codegen {

int StageSchedule::get(std::string_view knob, int otherwise) const {
  const auto found = knobs.find(knob);
  return found == knobs.end() ? otherwise : found->second;
}

std::string to_string(const StageSchedule& schedule) {
  std::string text = schedule.route;
  for (const auto& [knob, value] : schedule.knobs) text += fmt::format(" {}={}", knob, value);
  return text;
}

std::string to_string(const Schedule& schedule) {
  std::string text;
  for (const StageSchedule& stage : schedule) {
    if (!text.empty()) text += " | ";
    text += to_string(stage);
  }
  return text;
}

Schedule parse_schedule(std::string_view text) {
  Schedule schedule;
  for (const std::string_view stage_text : split(text, '|')) {
    const auto words = split(stage_text, ' ');
    StageSchedule& stage = schedule.emplace_back(StageSchedule{lowercase(words[0])});
    for (size_t i = 1; i < words.size(); ++i) {
      if (words[i].empty()) continue;
      const auto parts = split(words[i], '=');
      const auto value = parts.size() == 2 ? parse_integer(parts[1]) : std::nullopt;
      if (!value || !std::in_range<int>(*value)) {
        fail(ErrorKind::Argument, "schedule '{}': '{}' is not KNOB=NUMBER", text, words[i]);
      }
      stage.knobs[lowercase(parts[0])] = static_cast<int>(*value);
    }
  }
  return schedule;
}

}  // namespace isobit::codegen
