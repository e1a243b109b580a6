#include "headrace/pipeline/residence.h"

namespace headrace::pipeline {

void Residence::take_in_buffers(const Call& call) {
  if (is_settled_) return;
  const std::vector<graph::NamedTensor>& state = call.subject.state;
  const auto buffers = state.begin() + static_cast<ptrdiff_t>(call.subject.parameters);
  if (crew_ != nullptr) even_out(*crew_, {}, {buffers, state.end()});
}

void Residence::settle(const Call& call, const Plan& plan, Homes homes) {
  const std::vector<graph::NamedTensor>& state = call.subject.state;
  const bool shares_out = crew_ != nullptr && !is_settled_;
  if (shares_out) holdings_ = Holdings(plan, call.subject);
  for (size_t i = 0; crew_ != nullptr && i < homes.size(); ++i) {
    if (!holds(state[i].name)) homes[i].reset();
  }
  if (!homes.empty()) place(state, homes);
  if (shares_out) {
    const auto buffers = state.begin() + static_cast<ptrdiff_t>(call.subject.parameters);
    even_out(*crew_, holdings_, {state.begin(), buffers});
    crew_->meet({.topic = "placing the weights"});
    crew_->note_settled();
  }
  is_settled_ = true;
}

}  // namespace headrace::pipeline
