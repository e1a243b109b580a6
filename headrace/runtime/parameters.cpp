#include "headrace/runtime/parameters.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <span>

#include "headrace/base/progress.h"
#include "headrace/checkpoint/checkpoint.h"
#include "headrace/comm/record.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/runtime/stale.h"
#include "headrace/shard/norm.h"
#include "headrace/shard/shard.h"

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
  for (size_t i = 0; i < tensors.size(); ++i) dispatch::replace_data(tensors[i], twins[i]);
}

bool is_placed(const State& state, const Homes& homes) {
  for (size_t i = 0; i < homes.size(); ++i) {
    if (homes[i] && state[i].tensor.device() != *homes[i]) return false;
  }
  return true;
}

// Moves each tensor and its gradient home, under their own identities. Tensors that share memory
// go on doing so, at the home of the first.
void place(const State& state, const Homes& homes) {
  for (size_t i = 0; i < state.size(); ++i) {
    if (!homes[i] || !state[i].tensor.is_meta()) continue;
    fail<ArgumentError>("Pipeline: \"", state[i].name, "\" is on the meta device, so it cannot be ",
                        "moved to ", *homes[i], ". Load its values first, or pass weights.");
  }
  for (const std::vector<size_t>& group : graph::movable_groups(state)) {
    const auto first = std::ranges::find_if(group, [&](size_t i) { return homes[i].has_value(); });
    if (first == group.end() || homes[*first] == state[*first].tensor.device()) continue;
    move_together(graph::tensors_at(state, group), homes[*first].value());
  }
}

// The second goes first.
std::shared_ptr<void> held_together(std::shared_ptr<void> first, std::shared_ptr<void> second) {
  using Pair = std::pair<std::shared_ptr<void>, std::shared_ptr<void>>;
  return std::make_shared<Pair>(std::move(first), std::move(second));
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

State wholes_of(const std::string& caller, const State& tensors) {
  State wholes;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.is_meta()) fail<ArgumentError>(caller, ": \"", name, "\" has no values.");
    checkpoint::release_memory_of_whole(tensor);
    wholes.push_back({name, is_sharded(tensor) ? full_tensor(tensor) : tensor.detach()});
  }
  return wholes;
}

}  // namespace

Parameters::Parameters(std::optional<std::filesystem::path> weights,
                       checkpoint::Conversion conversion, Coordinator* coordinator,
                       std::optional<Mesh> mesh)
    : path_(std::move(weights)),
      conversion_(std::move(conversion)),
      coordinator_(coordinator),
      mesh_(std::move(mesh)),
      shards_(coordinator != nullptr ? &coordinator->replica_peers() : nullptr),
      spans_replicas_(mesh_.has_value()) {}

std::shared_ptr<void> Parameters::begin_call(std::string_view caller, const State& state) {
  std::shared_ptr<void> call(this, [access = std::make_shared<StaleAccess>(state)](
                                       Parameters* self) { self->shards_.end_call(); });
  shards_.begin_call(caller, state);
  spans_replicas_ |= !shards_.empty();
  for (size_t i = 0; !is_settled_ && i < state.size(); ++i) {
    if (dispatch::is_placeholder(state[i].tensor))
      given_shards_.insert(state[i].tensor.unsafeGetTensorImpl());
  }
  return call;
}

std::vector<bool> Parameters::find_gathered(const graph::Subject& subject) const {
  const bool will_shard = mesh_ && !is_settled_;
  std::vector<bool> is_gathered =
      will_shard ? find_shardable(subject) : std::vector<bool>(subject.state.size());
  for (size_t i = 0; i < is_gathered.size(); ++i) {
    const at::Tensor& tensor = subject.state[i].tensor;
    is_gathered[i] = (is_gathered[i] && tensor.dim() > 0) || dispatch::is_placeholder(tensor);
    if (const ReplicaShards::Shard* shard = shards_.find(tensor))
      is_gathered[i] = shard->chunked.has_value() || (will_shard && is_gathered[i]);
  }
  return is_gathered;
}

bool Parameters::are_elsewhere() const {
  if (coordinator_ == nullptr) return false;
  return is_settled_ ? coordinator_->ranks() > 1 || spans_replicas_ : !path_ && !shards_.empty();
}

// A tensor that has values of its own, such as a new head, need not be in the files.
void Parameters::open_weights(const std::vector<checkpoint::Entry>& entries) {
  const auto busy = coordinator_ != nullptr ? coordinator_->pipeline_peers().keep_busy() : nullptr;
  weights_.emplace(path_.value(), conversion_);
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
    Progress::note("reading " + name);
    const at::Tensor values = weights_.value().read(found->second);
    if (tensor.is_meta()) {
      const c10::Device home = homes.empty() ? c10::kCPU : homes[i].value_or(c10::kCPU);
      const at::Tensor own = dispatch::shard_of(dispatch::gradient_for(tensor, values));
      dispatch::replace_data(tensor,
                             dispatch::assemble_like(tensor, dispatch::bring_to(own, home)));
    } else {
      checkpoint::overwrite(tensor, values);
    }
    unread_->erase(found);
    checkpoint::release_memory_of_whole(tensor);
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
  if (path_) {
    shards_.end_call();
    read_weights(buffers, {});
    shards_.begin_call(caller, subject.state);
  }
  if (coordinator_ != nullptr) broadcast_state(*coordinator_, {}, buffers);
}

// One at a time, so that no rank has all that is read.
void Parameters::shard_all(const graph::Subject& subject, const Homes& homes) {
  const std::vector<bool> is_shardable = find_shardable(subject);
  const comm::Communicator& replicas = coordinator_->replica_peers();
  const auto busy = replicas.keep_busy();
  std::optional<Mesh> inner;
  for (const auto& [name, tensor] : parameters_in(subject)) {
    if (!inner && is_sharded(tensor) && !is_spread_over(tensor, replicas)) inner = mesh_of(tensor);
  }
  for (size_t i = 0; i < subject.parameters; ++i) {
    const graph::NamedTensor& parameter = subject.state[i];
    read_weights({parameter}, homes.empty() ? homes : Homes{homes[i]});
    if (!is_shardable[i] || !holds(parameter.name)) continue;
    shard_over_replicas(parameter, mesh_.value(), inner, replicas);
    checkpoint::release_memory_of_whole(parameter.tensor);
  }
}

// Only what this rank holds keeps its home.
void Parameters::hold_own(const std::string& caller, const graph::Subject& subject, Homes& homes) {
  holdings_.follow(caller, parameters_in(subject));
  for (size_t i = 0; i < homes.size(); ++i) {
    if (!holds(subject.state[i].name)) homes[i].reset();
  }
}

void Parameters::settle(const std::string& caller, const graph::Subject& subject, const Plan& plan,
                        Homes homes, bool is_eager) {
  const State& state = subject.state;
  const bool is_first = !is_settled_;
  std::optional<Progress> progress;
  if (path_ && is_first) progress.emplace(is_first_rank() ? "loading" : "");
  if (coordinator_ != nullptr) {
    if (is_first) holdings_ = Holdings(plan, subject, is_eager);
    hold_own(caller, subject, homes);
  }
  const bool moves = is_first || !is_placed(state, homes);
  if (moves) shards_.end_call();
  if (path_ && is_first) {
    if (!mesh_) read_weights(state, homes);
    mark_stale(/*were_loaded=*/true);
  }
  refresh_stale(caller, coordinator_, holdings_, state);
  if (mesh_ && is_first) {
    broadcast_state(*coordinator_, holdings_, holdings_.parameters());
    shard_all(subject, homes);
  }
  if (moves && !homes.empty()) place(state, homes);
  if (coordinator_ != nullptr && is_first) {
    if (!mesh_) broadcast_state(*coordinator_, holdings_, holdings_.parameters());
    coordinator_->sync({.topic = "placing the weights"});
    coordinator_->note_settled();
  }
  if (moves) shards_.begin_call(caller, state);
  if (coordinator_ != nullptr && !is_first)
    check_tied_copies(caller, *coordinator_, holdings_, shards_);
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
    const bool is_first = holdings_.first_holder(name) == coordinator_->rank() &&
                          (coordinator_->replica() == 0 ||
                           is_spread_over(entry.tensor, coordinator_->replica_peers()));
    entry.is_saved = is_first && coordinator_->replica() == 0 && coordinator_->shard() == 0;
    entry.is_gathered = is_first && !entry.is_saved;
    facts.push_back(fact_of({.name = entry.names[0], .tensor = entry.tensor}));
  }
  coordinator_->sync({.topic = "listing the state", .facts = std::move(facts)});
  refresh_stale(caller, coordinator_, holdings_, holdings_.parameters());
}

// Each replica gathers what any of them needs.
std::shared_ptr<void> Parameters::unshard(const State& state, const State& local,
                                          const std::vector<Need>& needs) const {
  if (!spans_replicas_) return nullptr;
  std::set<int64_t> entries;
  for (const auto& [entry, rank, is_staged] : needs) {
    const std::string& name = state[entry].name;
    if (holdings_.holds(rank, name) ? rank == coordinator_->rank() && !is_staged
                                    : holdings_.first_holder(name) == coordinator_->rank())
      entries.insert(static_cast<int64_t>(entry));
  }
  for (const comm::Message& message :
       coordinator_
           ->sync_all({.topic = "gathering weights",
                       .to_replicas = {.text = comm::RecordWriter().put_list(entries).take()}})
           .replicas) {
    for (const int64_t entry : comm::RecordReader(message.text).get_list<std::vector<int64_t>>())
      entries.insert(entry);
  }
  std::vector<const ReplicaShards::Shard*> shards;
  graph::Tensors tensors;
  for (const int64_t entry : entries) {
    if (!dispatch::is_placeholder(local.at(entry).tensor)) continue;
    shards.push_back(shards_.find(state[entry].tensor));
    tensors.push_back(local[entry].tensor);
  }
  return shards.empty() ? nullptr : shards_.gather(shards, tensors);
}

std::shared_ptr<void> Parameters::fetch(const State& state, const State& local,
                                        std::vector<Need> needs) const {
  if (coordinator_ == nullptr) return nullptr;
  std::shared_ptr<void> unsharded = unshard(state, local, needs);
  return held_together(
      std::move(unsharded),
      std::make_shared<FetchedWeights>(*coordinator_, holdings_, local, std::move(needs)));
}

std::shared_ptr<void> Parameters::fetch_all(const graph::Subject& subject) const {
  std::vector<Need> needs;
  for (size_t entry = 0; coordinator_ != nullptr && entry < subject.state.size(); ++entry) {
    for (int rank = 0; rank < coordinator_->ranks(); ++rank) {
      if (entry < subject.parameters || holdings_.holds(rank, subject.state[entry].name))
        needs.push_back({entry, rank});
    }
  }
  return fetch(subject.state, subject.state, std::move(needs));
}

std::shared_ptr<void> Parameters::fetch_held(const State& state) {
  std::shared_ptr<void> fetched = fetched_held_.lock();
  if (fetched || shards_.empty()) return fetched;
  std::vector<Need> needs;
  for (size_t entry = 0; entry < state.size(); ++entry) {
    if (holds(state[entry].name)) needs.push_back({entry, coordinator_->rank()});
  }
  fetched_held_ = fetched = held_together(unshard(state, state, needs), nullptr);
  return fetched;
}

std::shared_ptr<void> Parameters::gather(const std::string& caller, const graph::Subject& subject) {
  std::shared_ptr<void> call = begin_call(caller, subject.state);
  refresh_stale(caller, coordinator_, holdings_, subject.state);
  std::shared_ptr<void> fetched = fetch_all(subject);
  note_gathered(subject.state);
  const c10::NoGradGuard no_grad;
  const auto plain = std::make_shared<std::deque<graph::Swap>>();
  for (const auto& [name, tensor] : subject.state) {
    if (is_sharded(tensor)) plain->emplace_back(tensor, full_tensor(tensor));
  }
  return held_together(held_together(std::move(call), std::move(fetched)), plain);
}

bool Parameters::is_first_rank() const {
  return coordinator_ == nullptr ||
         coordinator_->rank() + coordinator_->replica() + coordinator_->shard() == 0;
}

void Parameters::check_read(const std::string& caller) const {
  if (path_ && !is_settled_)
    fail(caller, ": the weights have not been read yet. Call prepare first, with a batch.");
}

void Parameters::show(const std::string& caller, const State& state,
                      const std::vector<State>& groups,
                      const std::function<void(size_t, const State&)>& visit) {
  check_read(caller);
  const Progress progress(is_first_rank() ? "exporting" : "");
  const c10::NoGradGuard no_grad;
  const bool is_spread = coordinator_ != nullptr && is_settled_;
  const std::shared_ptr<void> call = is_spread ? begin_call(caller, state) : nullptr;
  if (is_spread) refresh_stale(caller, coordinator_, holdings_, state);
  std::unordered_map<const void*, size_t> entries;
  for (size_t i = 0; i < state.size(); ++i) entries[state[i].tensor.unsafeGetTensorImpl()] = i;
  for (size_t i = 0; i < groups.size(); ++i) {
    Progress::note(concat(i, " of ", groups.size(), " parts"));
    std::vector<Need> needs;
    for (const auto& [name, tensor] : groups[i])
      needs.push_back({.entry = entries.at(tensor.unsafeGetTensorImpl())});
    const std::shared_ptr<void> fetched = is_spread ? fetch(state, state, needs) : nullptr;
    const bool has_them = !is_spread || coordinator_->rank() == 0;
    const State wholes = has_them ? wholes_of(caller, groups[i]) : State();
    if (is_first_rank()) visit(i, wholes);
    if (coordinator_ != nullptr) coordinator_->tell_all("exporting", "");
  }
}

std::shared_ptr<Buckets> Parameters::make_buckets(const State& state, const State& local,
                                                  bool sums_gradients,
                                                  compile::Arena& arena) const {
  if (!sums_gradients && !spans_replicas_) return nullptr;
  std::vector<Buckets::Entry> entries;
  for (size_t i = 0; i < state.size(); ++i) {
    const auto& [name, tensor] = local[i];
    const ReplicaShards::Shard* shard = shards_.find(state[i].tensor);
    const bool is_trained = sums_gradients && tensor.requires_grad() && tensor.is_leaf() &&
                            dispatch::is_plain(tensor) && holds(name);
    entries.push_back({tensor, shard, is_trained});
  }
  return std::make_shared<Buckets>(coordinator_->replica_peers(), std::move(entries), arena);
}

at::Tensor Parameters::clip_grad_norm(const State& held, double max_norm) const {
  if (std::isnan(max_norm) || max_norm < 0) {
    fail<ArgumentError>("Pipeline.clip_grad_norm: max_norm is ", max_norm,
                        " but must be 0 or more.");
  }
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> sharded;
  std::vector<at::Tensor> norms;
  for (const auto& [name, parameter] : held) {
    if (!parameter.grad().defined()) continue;
    gradients.push_back(parameter.grad());
    if (coordinator_ != nullptr && coordinator_->rank() != holdings_.first_holder(name)) continue;
    if (is_sharded(gradients.back())) {
      sharded.push_back(gradients.back());
    } else {
      norms.push_back(at::linalg_vector_norm(values_of(gradients.back())));
    }
  }
  if (spans_replicas_) coordinator_->sync_all({.topic = "clipping together"});
  std::ranges::copy(shard::norms_by_mesh(sharded), std::back_inserter(norms));
  at::Tensor norm = joint_norm(std::move(norms));
  if (coordinator_ != nullptr) norm = norm_over_ranks(norm, max_norm, *coordinator_);
  constexpr double kGuard = 1e-6;  // as in torch.nn.utils.clip_grad_norm_, whose results it matches
  const at::Tensor factor = norm.add(kGuard).reciprocal().mul(max_norm).clamp_max(1);
  for (const at::Tensor& gradient : gradients)
    dispatch::shard_of(gradient).mul_(factor.to(gradient.device()));
  return norm;
}

}  // namespace headrace::runtime
