// Keeps a rank's account of memory.
#include "headrace/schedule/ledger.h"

#include <algorithm>
#include <utility>

namespace headrace::schedule {

Ledger::Ledger(std::vector<int> stages, const Costs& costs, double limit)
    : stages_(std::move(stages)), costs_(&costs), limit_(limit), forwards_(stages_.size()) {
  for (const int stage : stages_) {
    claimed_ += memory_of(stage);
  }
}

void Ledger::record(const Action& action) {
  held_ += costs_->stages[action.stage].memory_change(action.pass);
  if (action.pass != Pass::forward) {
    return;
  }
  ++forwards_[std::ranges::lower_bound(stages_, action.stage) - stages_.begin()];
  if (action.microbatch > lead_) {
    claimed_ += memory_of(action.stage);
  } else if (action.stage == stages_.back()) {
    pass_the_lead_on();
  }
}

void Ledger::pass_the_lead_on() {
  ++lead_;
  claimed_ = 0;
  for (size_t index = 0; index < stages_.size(); ++index) {
    claimed_ += memory_of(stages_[index]) * std::max(1, forwards_[index] - lead_);
  }
}

}  // namespace headrace::schedule
