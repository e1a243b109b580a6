#include "headrace/runtime/coordinator.h"

#include <algorithm>
#include <random>
#include <utility>

#include "headrace/comm/message.h"
#include "headrace/comm/record.h"
#include "headrace/dispatch/random.h"
#include "headrace/runtime/records.h"

namespace headrace::runtime {
namespace {

using comm::is_a;

// An empty name stands for those of sharded parameters. Axes of one rank are left out.
std::vector<int> axes_for(const Mesh& mesh, std::string_view name) {
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(mesh.shape()); ++axis) {
    const std::string& own = mesh.names().at(axis);
    if (mesh.shape()[axis] > 1 && (name.empty() ? own != "pp" && own != "dp" : own == name))
      axes.push_back(axis);
  }
  return axes;
}

std::shared_ptr<comm::Communicator> peers_along(const Mesh& mesh, std::string_view name,
                                                comm::Seconds timeout) {
  const std::vector<int> axes = axes_for(mesh, name);
  const Group group =
      axes.empty() ? mesh.group().subgroup({mesh.group().rank()}) : mesh.along(axes).group();
  return group.communicator()->with_timeout(timeout);
}

std::vector<std::string> joined_texts(const Messages& lists) {
  std::vector<std::string> all;
  for (const comm::Message& list : lists) {
    std::ranges::move(decode<std::vector<std::string>>(list.text), std::back_inserter(all));
  }
  return all;
}

std::vector<std::string> texts_of(const Messages& messages) {
  std::vector<std::string> texts;
  texts.reserve(messages.size());
  for (const comm::Message& message : messages) texts.push_back(message.text);
  return texts;
}

}  // namespace

Coordinator::Coordinator(const Mesh& mesh, comm::Seconds timeout, Facts options)
    : all_(mesh.group().communicator()->with_timeout(timeout)),
      pipeline_(peers_along(mesh, "pp", timeout)),
      shards_(peers_along(mesh, "", timeout)),
      replicas_(peers_along(mesh, "dp", timeout)),
      options_(std::move(options)) {}

// Leaves an error, anyone's, in `error_`. `Stopped` stands in for one that has yet to be heard, and
// travels as a message with no digest. `seed` becomes the first rank's.
Messages Coordinator::exchange(const comm::Communicator& peers, Messages sent, const Facts& facts,
                               uint64_t& seed) {
  if (sent.empty()) sent.emplace_back();
  if (peers.ranks() == 1) return sent;
  const std::string digest = digest_of(facts);
  const bool is_stopped = is_a<Stopped>(error_);
  if (is_stopped) error_ = nullptr;
  for (comm::Message& message : sent) {
    if (error_ || is_stopped) message = {.error = error_};
    if (!is_stopped) message.text.insert(0, digest + comm::RecordWriter().put(seed).take());
  }
  Messages gathered = comm::exchange(peers, std::move(sent));
  for (const comm::Message& message : gathered) {
    if (!error_) error_ = message.error;
  }
  if (!error_ && std::ranges::count(gathered, "", &comm::Message::text) > 0) {
    error_ = std::make_exception_ptr(Stopped());
  }
  if (error_) return {};
  const std::string first = gathered[0].text.substr(0, digest.size());
  const std::string first_seed = gathered[0].text.substr(first.size(), sizeof seed);
  for (int rank = 0; rank < peers.ranks(); ++rank) {
    if (gathered[rank].text.starts_with(first)) {
      gathered[rank].text.erase(0, digest.size() + sizeof seed);
      continue;
    }
    const Messages all = comm::exchange(peers, {{.text = encode(facts)}});
    error_ = std::make_exception_ptr(ArgumentError(
        concat(caller_, ": ",
               word_difference(peers.world_rank(0), decode<Facts>(all[0].text),
                               peers.world_rank(rank), decode<Facts>(all[rank].text)))));
    return gathered;
  }
  seed = comm::RecordReader(first_seed).get<uint64_t>();
  return gathered;
}

Coordinator::Received Coordinator::hold(SyncPoint point, bool with_replicas) {
  is_known_to_all_ = true;  // in case the transport throws
  Facts& facts = point.facts;
  facts.insert(facts.begin(),
               {{.subject = "the call", .value = caller_},
                {.subject = "the pipeline's random number", .value = std::to_string(token_)},
                {.subject = "its stage of work", .value = std::string(point.topic)}});
  const auto take = [&](Fact::About about) {
    const auto rest =
        std::ranges::stable_partition(facts, [&](const Fact& fact) { return fact.about != about; });
    Facts taken(rest.begin(), rest.end());
    facts.erase(rest.begin(), rest.end());
    return taken;
  };
  const Facts for_shards = take(Fact::About::shards);
  const Facts for_replicas = take(Fact::About::replicas);
  Received gathered{.own_seed = point.seed};
  gathered.pipeline = exchange(*pipeline_, std::move(point.to_pipeline), facts, gathered.own_seed);
  std::erase_if(facts, [](const Fact& fact) { return !fact.binds_shards(); });
  facts.insert(facts.end(), for_shards.begin(), for_shards.end());
  gathered.shards = exchange(*shards_, {std::move(point.to_shards)}, facts, gathered.own_seed);
  gathered.first_seed = gathered.own_seed;
  facts.insert(facts.end(), for_replicas.begin(), for_replicas.end());
  if ((replicas() > 1 || scope_ == Scope::weights) && (with_replicas || error_)) {
    std::erase_if(facts, [](const Fact& fact) { return !fact.binds_replicas(); });
    gathered.replicas =
        exchange(*replicas_, {std::move(point.to_replicas)}, facts, gathered.first_seed);
  } else {
    gathered.replicas = {std::move(point.to_replicas)};
  }
  is_known_to_all_ = error_ && !is_a<Stopped>(error_);
  return gathered;
}

Coordinator::Received Coordinator::sync(SyncPoint point) {
  Received gathered = hold(std::move(point), replicas() > 1);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  return gathered;
}

Coordinator::Received Coordinator::sync_all(SyncPoint point) {
  Received gathered = hold(std::move(point), true);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  return gathered;
}

Messages Coordinator::sync_pipeline(SyncPoint point) {
  Received gathered = hold(std::move(point), false);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  return std::move(gathered.pipeline);
}

void Coordinator::hear_failure() {
  error_ = std::make_exception_ptr(Stopped());
  hold({}, true);
  const std::exception_ptr gathered = std::exchange(error_, nullptr);
  if (is_known_to_all_) std::rethrow_exception(gathered);
}

void Coordinator::call(std::string name, Scope scope, c10::function_ref<void()> work) {
  caller_ = std::move(name);
  scope_ = scope;
  place_.clear();
  error_ = nullptr;
  is_known_to_all_ = false;
  // Ranks whose meshes differ would not even agree on whom to sync with.
  if (uint64_t unused = 0; !options_.empty()) exchange(*all_, {}, options_, unused);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  options_.clear();
  try {
    work();
    if (scope == Scope::weights) sync_all({.topic = "finishing together"});
  } catch (...) {
    if (!is_known_to_all_) report(std::current_exception());
    throw;
  }
}

void Coordinator::connect_replicas() {
  const c10::Device device = replicas_->device();
  if (std::exchange(are_replicas_connected_, true) || device.is_cpu()) return;
  replicas_->or_abandon([&] {
    const at::Tensor zero = comm::allocate_bytes(sizeof(float), device).view(c10::kFloat).zero_();
    replicas_->wait(replicas_->all_reduce(zero));
    replicas_->synchronize();
  });
}

RankError Coordinator::own_failure(const std::exception_ptr& error) const {
  const int rank = all_->world_rank(all_->rank());
  return {rank, concat(caller_, ": rank ", rank, " failed", place_, ": ", comm::describe(error))};
}

// A stage's error is the same on all ranks, so that all of them catch it or none does.
void Coordinator::report(const std::exception_ptr& error) {
  error_ = std::make_exception_ptr(own_failure(error));
  try {
    hold({}, true);
  } catch (const RankError&) {  // NOLINT(bugprone-empty-catch): the next call will tell of that
  }
  error_ = nullptr;
  if (!place_.empty()) std::throw_with_nested(own_failure(error));
}

std::vector<std::string> Coordinator::tell_all(std::string_view topic, const std::string& text) {
  std::vector<std::string> own =
      texts_of(sync_pipeline({.topic = topic, .to_pipeline = {{.text = text}}}));
  if (shards() > 1)
    own = joined_texts(sync({.topic = topic, .to_shards = {.text = encode(own)}}).shards);
  if (replicas() > 1)
    own = joined_texts(sync({.topic = topic, .to_replicas = {.text = encode(own)}}).replicas);
  return own;
}

std::string Coordinator::decide(std::string_view topic, c10::function_ref<std::string()> decision) {
  std::string text;
  if (rank() == 0 && shard() == 0 && replica() == 0) {
    const auto busy = all_->keep_busy();
    std::random_device entropy;
    text = encode(std::pair(dispatch::mix_seed(entropy(), entropy()), decision()));
  }
  std::tie(token_, text) = decode<std::pair<uint64_t, std::string>>(tell_all(topic, text)[0]);
  return text;
}

std::vector<double> Coordinator::sum_over_replicas(const std::vector<double>& numbers) {
  if (replicas() == 1) return numbers;
  std::vector<double> sums(numbers.size());
  for (const comm::Message& each :
       sync({.topic = "counting rows", .to_replicas = {.text = encode(numbers)}}).replicas) {
    std::ranges::transform(sums, decode<std::vector<double>>(each.text), sums.begin(), std::plus());
  }
  return sums;
}

void Coordinator::begin_run(bool is_joint) {
  occasion_ = scope_ == Scope::replicas || is_joint
                  ? dispatch::mix_seed(token_, ++joint_runs_)
                  : dispatch::mix_seed(token_ + 1 + replica(), ++own_runs_);
}

void take_numbers(const Messages& heard, std::span<int64_t> by_rank) {
  for (size_t i = 0; i < by_rank.size(); ++i) by_rank[i] = std::stoll(heard[i].text);
}

comm::Message pack_named(const std::vector<graph::NamedTensor>& tensors) {
  comm::Message message;
  std::vector<std::string> names;
  for (const auto& [name, tensor] : tensors) {
    names.push_back(name);
    message.tensors.push_back(tensor.variable_data());
  }
  message.text = encode(names);
  return message;
}

std::vector<graph::NamedTensor> unpack_named(const comm::Message& message) {
  std::vector<graph::NamedTensor> tensors;
  for (std::string& name : decode<std::vector<std::string>>(message.text)) {
    tensors.push_back({.name = std::move(name), .tensor = message.tensors.at(tensors.size())});
  }
  return tensors;
}

}  // namespace headrace::runtime
