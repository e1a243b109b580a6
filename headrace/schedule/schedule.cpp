// A verified schedule and its text form.
#include "headrace/schedule/schedule.h"

#include <ostream>
#include <string_view>
#include <utility>

#include "headrace/base/text.h"
#include "headrace/schedule/verify.h"

namespace headrace {

char letter(Pass pass) { return std::string_view("FIWB").at(static_cast<size_t>(pass)); }

std::ostream& operator<<(std::ostream& out, const Action& action) {
  return out << action.stage << letter(action.pass) << action.microbatch;
}

Schedule::Schedule(std::vector<std::vector<Action>> rows, std::string name)
    : name_(std::move(name)), rows_(std::move(rows)) {
  schedule::Shape shape = schedule::verify(rows_);
  placement_ = std::move(shape.placement);
  microbatches_ = shape.microbatches;
}

std::string Schedule::csv() const {
  std::string text;
  for (const auto& row : rows_) {
    text += join(row, ",");
    text += '\n';
  }
  return text;
}

}  // namespace headrace
