#include "headrace/runtime/parameters.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "headrace/checkpoint/checkpoint.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/runtime/stale.h"

namespace headrace::runtime {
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

// All copies come first, so that running out of memory parts no tensor from its gradient.
void move_together(graph::Tensors tensors, c10::Device device) {
  graph::Tensors twins = dispatch::twins_on(tensors, device, dispatch::Twin::copy);
  for (size_t i = 0, count = tensors.size(); i < count; ++i) {
    if (!tensors[i].is_leaf() || !tensors[i].grad().defined()) continue;
    tensors.push_back(tensors[i].grad());
    twins.push_back(dispatch::twins_on({tensors.back()}, device, dispatch::Twin::copy)[0]);
  }
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i].set_data(twins[i]);
}

// Moves each tensor and its gradient home, under their own identities. Tensors that share memory
// go on doing so, at the home of the first.
void place(const std::vector<graph::NamedTensor>& state, const Homes& homes) {
  bool is_placed = true;
  for (size_t i = 0; i < state.size(); ++i) {
    if (!homes[i] || state[i].tensor.device() == *homes[i]) continue;
    is_placed = false;
    if (!state[i].tensor.is_meta()) continue;
    fail<ArgumentError>("Pipeline: \"", state[i].name, "\" is on the meta device, so it cannot be ",
                        "moved to ", *homes[i], ". Load its values first, or pass weights.");
  }
  if (is_placed) return;
  for (const std::vector<size_t>& group : graph::movable_groups(state)) {
    const auto first = std::ranges::find_if(group, [&](size_t i) { return homes[i].has_value(); });
    if (first == group.end() || homes[*first] == state[*first].tensor.device()) continue;
    move_together(graph::tensors_at(state, group), homes[*first].value());
  }
}

at::Tensor values_of(const at::Tensor& gradient) {
  return gradient.is_sparse() ? gradient.coalesce().values() : gradient;
}

at::Tensor joint_norm(std::vector<at::Tensor> norms) {
  if (norms.empty()) return at::zeros({});
  for (at::Tensor& norm : norms) norm = norm.to(norms[0].device());
  return at::linalg_vector_norm(at::stack(norms));
}

at::Tensor norm_over_ranks(const at::Tensor& own, double max_norm, Coordinator& coordinator) {
  std::vector<at::Tensor> norms;
  for (const comm::Message& message :
       coordinator.sync_pipeline({.topic = "clipping",
                                  .facts = {{.subject = "max_norm", .value = concat(max_norm)}},
                                  .to_pipeline = {{.tensors = {own.cpu()}}}})) {
    norms.push_back(message.tensors.at(0));
  }
  return joint_norm(std::move(norms)).to(own.device());
}

}  // namespace

// A tensor that has values of its own, such as a new head, need not be in the files.
void Parameters::open_weights(const std::vector<checkpoint::Entry>& entries) {
  weights_.emplace(path_.value());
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
    warn(concat("Pipeline: ", *path_, " has no values for ", checkpoint::some_of(kept),
                ". Those parameters keep the values that they were built with."));
  }
  unread_.emplace();
  for (const checkpoint::Entry& entry : wanted)
    unread_->emplace(entry.tensor.unsafeGetTensorImpl(), entry);
}

// Straight to each tensor's device, so that the host needs memory for only one.
void Parameters::read_weights(const State& state, const Homes& homes) {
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

void Parameters::take_in_buffers(const std::string& caller, const graph::Subject& subject,
                                 c10::function_ref<std::vector<checkpoint::Entry>()> entries) {
  if (is_settled_) return;
  if (path_ && !unread_) open_weights(entries());
  for (const auto& [name, tensor] : parameters_in(subject)) {
    if (path_ || !tensor.is_meta()) continue;
    fail<ArgumentError>(caller, ": \"", name, "\" is on the meta device. Load its values ",
                        "first, or pass weights.");
  }
  const State buffers = buffers_in(subject);
  read_weights(buffers, {});
  if (coordinator_ != nullptr) broadcast_state(*coordinator_, {}, buffers);
}

void Parameters::settle(const std::string& caller, const graph::Subject& subject, const Plan& plan,
                        Homes homes, bool is_eager) {
  const State& state = subject.state;
  if (coordinator_ != nullptr && !is_settled_) holdings_ = Holdings(plan, subject, is_eager);
  if (coordinator_ != nullptr) holdings_.follow(caller, parameters_in(subject));
  for (size_t i = 0; coordinator_ != nullptr && i < homes.size(); ++i) {
    if (!holds(state[i].name)) homes[i].reset();
  }
  if (path_ && !is_settled_) {
    read_weights(state, homes);
    mark_stale(/*were_loaded=*/true);
  }
  refresh_stale(caller, coordinator_, holdings_, state);
  if (!homes.empty()) place(state, homes);
  if (coordinator_ != nullptr && is_settled_) check_tied_copies(caller, *coordinator_, holdings_);
  if (coordinator_ != nullptr && !is_settled_) {
    broadcast_state(*coordinator_, holdings_, holdings_.parameters());
    coordinator_->sync({.topic = "placing the weights"});
    coordinator_->note_settled();
  }
  is_settled_ = true;
  weights_.reset();
}

void Parameters::mark_stale(bool were_loaded) const {
  if (coordinator_ != nullptr) runtime::mark_stale(*coordinator_, holdings_, were_loaded);
}

State Parameters::held(std::string_view caller, State parameters) {
  if (coordinator_ != nullptr) holdings_.follow(caller, parameters);
  std::erase_if(parameters, [&](const graph::NamedTensor& each) { return !holds(each.name); });
  return parameters;
}

void Parameters::share_out(const std::string& caller, std::vector<checkpoint::Entry>& entries) {
  if (coordinator_ == nullptr) {
    if (!path_ || is_settled_) return;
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
  refresh_stale(caller, coordinator_, holdings_, holdings_.parameters());
}

std::shared_ptr<void> Parameters::fetch(const State& state, std::vector<Need> needs) const {
  if (coordinator_ == nullptr) return nullptr;
  return std::make_shared<FetchedWeights>(*coordinator_, holdings_, state, std::move(needs));
}

std::shared_ptr<void> Parameters::fetch_all(const graph::Subject& subject) const {
  std::vector<Need> needs;
  for (size_t entry = 0; coordinator_ != nullptr && entry < subject.parameters; ++entry) {
    for (int rank = 0; rank < coordinator_->ranks(); ++rank) needs.push_back({entry, rank});
  }
  return fetch(subject.state, std::move(needs));
}

std::shared_ptr<void> Parameters::gather(const std::string& caller,
                                         const graph::Subject& subject) const {
  struct Whole {
    explicit Whole(const State& state) : access(state) {}

    StaleAccess access;
    std::shared_ptr<void> fetched;
  };
  auto whole = std::make_shared<Whole>(subject.state);
  refresh_stale(caller, coordinator_, holdings_, subject.state);
  whole->fetched = fetch_all(subject);
  note_gathered(subject.state);
  return whole;
}

at::Tensor Parameters::clip_grad_norm(const State& held, double max_norm) const {
  if (std::isnan(max_norm) || max_norm < 0) {
    fail<ArgumentError>("Pipeline.clip_grad_norm: max_norm is ", max_norm,
                        " but must be 0 or more.");
  }
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> norms;
  for (const auto& [name, parameter] : held) {
    if (!parameter.grad().defined()) continue;
    gradients.push_back(parameter.grad());
    if (coordinator_ == nullptr || coordinator_->rank() == holdings_.first_holder(name)) {
      norms.push_back(dispatch::whole_of(at::linalg_vector_norm(values_of(gradients.back()))));
    }
  }
  at::Tensor norm = joint_norm(std::move(norms));
  if (coordinator_ != nullptr) norm = norm_over_ranks(norm, max_norm, *coordinator_);
  constexpr double kGuard = 1e-6;  // as in torch.nn.utils.clip_grad_norm_, whose results it matches
  const at::Tensor factor = norm.add(kGuard).reciprocal().mul(max_norm).clamp_max(1);
  for (const at::Tensor& gradient : gradients) gradient.mul_(factor.to(gradient.device()));
  return norm;
}

}  // namespace headrace::runtime
