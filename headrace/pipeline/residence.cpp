#include "headrace/pipeline/residence.h"

#include <algorithm>
#include <span>

#include "headrace/checkpoint/entries.h"
#include "headrace/dispatch/copies.h"
#include "headrace/pipeline/distributed/custody.h"

namespace headrace::pipeline {
namespace {

using State = std::vector<graph::NamedTensor>;

State parameters_in(const graph::Subject& subject) {
  const auto parameters = std::span(subject.state).first(subject.parameters);
  return {parameters.begin(), parameters.end()};
}

State buffers_in(const graph::Subject& subject) {
  const auto buffers = std::span(subject.state).subspan(subject.parameters);
  return {buffers.begin(), buffers.end()};
}

std::string state_name_of(const checkpoint::Entry& entry) {
  const std::string& name = entry.names[0];
  if (!name.starts_with(checkpoint::kLossPrefix)) return name;
  return "loss_fn." + name.substr(checkpoint::kLossPrefix.size());
}

}  // namespace

// A tensor that has values of its own, such as a new head, need not be in the files.
void Residence::open_weights(const std::vector<checkpoint::Entry>& entries) {
  weights_.emplace(settings_.weights.value());
  std::vector<checkpoint::Entry> wanted;
  std::vector<std::string> kept;
  for (const checkpoint::Entry& entry : entries) {
    if (entry.tensor.is_meta() || weights_->has(entry)) {
      wanted.push_back(entry);
    } else if (entry.tensor.requires_grad()) {
      kept.push_back(entry.names[0]);
    }
  }
  weights_->check(wanted.empty() ? entries : wanted);
  if (!kept.empty()) {
    warn(concat("Pipeline: ", *settings_.weights, " has no values for ", checkpoint::some_of(kept),
                ". Those parameters keep the values that they were built with."));
  }
  unread_.emplace();
  for (const checkpoint::Entry& entry : wanted)
    unread_->emplace(entry.tensor.unsafeGetTensorImpl(), entry);
}

// Straight to each tensor's device, so that the host needs memory for only one.
void Residence::read_weights(const State& state, const Homes& homes) {
  if (!unread_ || unread_->empty()) return;
  const auto busy = coordinator_ != nullptr ? coordinator_->pipeline_peers().keep_busy() : nullptr;
  for (size_t i = 0; i < state.size(); ++i) {
    const auto& [name, tensor] = state[i];
    const auto found = unread_->find(tensor.unsafeGetTensorImpl());
    if (found == unread_->end() || !holds(name)) continue;
    const at::Tensor values = weights_.value().read(found->second);
    if (tensor.is_meta()) {
      const c10::Device home = homes.empty() ? c10::kCPU : homes[i].value_or(c10::kCPU);
      dispatch::replace_data(tensor, dispatch::bring_to(values, home));
    } else {
      checkpoint::overwrite(tensor, values);
    }
    unread_->erase(found);
  }
}

void Residence::take_in_buffers(const Call& call) {
  if (is_settled_) return;
  if (settings_.weights && !unread_) open_weights(checkpoint::entries_of(call.stored()));
  for (const auto& [name, tensor] : parameters_in(call.subject)) {
    if (settings_.weights || !tensor.is_meta()) continue;
    fail<ArgumentError>(call.name, ": \"", name, "\" is on the meta device. Load its values ",
                        "first, or pass weights.");
  }
  const State buffers = buffers_in(call.subject);
  read_weights(buffers, {});
  if (coordinator_ != nullptr) even_out(*coordinator_, {}, buffers);
}

void Residence::settle(const Call& call, const Plan& plan, Homes homes, bool is_eager) {
  const State& state = call.subject.state;
  if (coordinator_ != nullptr && !is_settled_) holdings_ = Holdings(plan, call.subject, is_eager);
  if (coordinator_ != nullptr) holdings_.follow(call.name, parameters_in(call.subject));
  for (size_t i = 0; coordinator_ != nullptr && i < homes.size(); ++i) {
    if (!holds(state[i].name)) homes[i].reset();
  }
  if (settings_.weights && !is_settled_) {
    check_aliases(call.name, /*will_load=*/true);
    read_weights(state, homes);
    take_custody(/*were_loaded=*/true);
  }
  catch_up(call.name, coordinator_, holdings_, state);
  if (!homes.empty()) place(state, homes);
  if (coordinator_ != nullptr && is_settled_)
    check_tied_copies(call.name, *coordinator_, holdings_);
  if (coordinator_ != nullptr && !is_settled_) {
    even_out(*coordinator_, holdings_, holdings_.parameters());
    coordinator_->sync({.topic = "placing the weights"});
    coordinator_->note_settled();
  }
  is_settled_ = true;
  weights_.reset();
}

void Residence::check_aliases(std::string_view caller, bool will_load) const {
  if (coordinator_ != nullptr && coordinator_->ranks() > 1)
    refuse_arrays(caller, coordinator_->rank(), holdings_, will_load);
}

void Residence::take_custody(bool were_loaded) const {
  if (coordinator_ != nullptr) pipeline::take_custody(*coordinator_, holdings_, were_loaded);
}

State Residence::held(std::string_view caller, State parameters) {
  if (coordinator_ != nullptr) holdings_.follow(caller, parameters);
  std::erase_if(parameters, [&](const graph::NamedTensor& each) { return !holds(each.name); });
  return parameters;
}

void Residence::share_out(const std::string& caller, std::vector<checkpoint::Entry>& entries) {
  if (coordinator_ == nullptr) {
    if (!settings_.weights || is_settled_) return;
    if (!unread_) open_weights(entries);
    for (const checkpoint::Entry& entry : entries) read_weights({{.tensor = entry.tensor}}, {});
    return;
  }
  Facts facts;
  for (checkpoint::Entry& entry : entries) {
    const graph::NamedTensor* parameter = holdings_.find(entry.tensor);
    const std::string name = parameter != nullptr ? parameter->name : state_name_of(entry);
    if (entry.tensor.requires_grad()) holdings_.follow(caller, {{name, entry.tensor}});
    entry.is_held = holds(name);
    const bool is_first =
        coordinator_->replica() == 0 && holdings_.first_holder(name) == coordinator_->rank();
    entry.is_saved = is_first && coordinator_->shard() == 0;
    entry.is_gathered = is_first && !entry.is_saved;
    facts.push_back(fact_of({.name = entry.names[0], .tensor = entry.tensor}));
  }
  coordinator_->sync({.topic = "listing the state", .facts = std::move(facts)});
  catch_up(caller, coordinator_, holdings_, holdings_.parameters());
}

}  // namespace headrace::pipeline
