#include "headrace/pipeline/distributed/crew.h"

#include <algorithm>
#include <random>
#include <utility>

#include "headrace/comm/collectives.h"
#include "headrace/dispatch/random.h"
#include "headrace/pipeline/distributed/records.h"

namespace headrace::pipeline {
namespace {

std::shared_ptr<comm::Peers> peers_along(const Settings& settings, const std::string& name) {
  const Mesh& mesh = settings.mesh.value();
  const Group group =
      mesh.axis(name) ? mesh[name].group() : mesh.group().subgroup({mesh.group().rank()});
  return group.peers()->with_timeout(comm::Seconds(settings.timeout));
}

std::vector<std::string> texts_of(const Messages& messages) {
  std::vector<std::string> texts;
  texts.reserve(messages.size());
  for (const comm::Message& message : messages) texts.push_back(message.text);
  return texts;
}

}  // namespace

Crew::Crew(const Settings& settings)
    : all_(settings.mesh.value().group().peers()->with_timeout(comm::Seconds(settings.timeout))),
      pipeline_(peers_along(settings, "pp")),
      replicas_(peers_along(settings, "dp")),
      options_(facts_of(settings)) {}

// Leaves an error, anyone's, in `error_`.
Messages Crew::exchange(comm::Peers& peers, Messages sent, const Facts& facts) {
  if (sent.size() <= 1) sent.resize(peers.ranks(), sent.empty() ? comm::Message() : sent[0]);
  if (peers.ranks() == 1) return sent;
  const std::string digest = digest_of(facts);
  for (comm::Message& message : sent) {
    if (error_) message = {.error = error_};
    message.text.insert(0, digest);
  }
  Messages heard = comm::all_to_all(peers, std::move(sent));
  for (const comm::Message& message : heard) {
    if (!error_) error_ = message.error;
  }
  if (error_) return {};
  const std::string first = heard[0].text.substr(0, digest.size());
  for (int rank = 0; rank < peers.ranks(); ++rank) {
    if (heard[rank].text.starts_with(first)) {
      heard[rank].text.erase(0, digest.size());
      continue;
    }
    const Messages all = comm::all_gather(peers, {.text = encode(facts)});
    error_ = std::make_exception_ptr(ArgumentError(
        concat(caller_, ": ",
               word_difference(peers.world_rank(0), decode<Facts>(all[0].text),
                               peers.world_rank(rank), decode<Facts>(all[rank].text)))));
    break;
  }
  return heard;
}

Crew::Heard Crew::hold(Meeting meeting, bool with_replicas) {
  is_known_to_all_ = true;  // in case the transport throws
  Facts& facts = meeting.facts;
  facts.insert(facts.begin(),
               {{.subject = "the call", .value = caller_},
                {.subject = "its stage of work", .value = std::string(meeting.topic)}});
  Heard heard{.pipeline = exchange(*pipeline_, std::move(meeting.to_pipeline), facts)};
  if (replicas() > 1 && (with_replicas || error_)) {
    std::erase_if(facts, [](const Fact& fact) { return !fact.binds_replicas(); });
    heard.replicas = exchange(*replicas_, {std::move(meeting.to_replicas)}, facts);
  } else {
    heard.replicas = {std::move(meeting.to_replicas)};
  }
  is_known_to_all_ = error_ != nullptr;
  return heard;
}

Crew::Heard Crew::meet(Meeting meeting) {
  Heard heard = hold(std::move(meeting), true);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  return heard;
}

Messages Crew::meet_pipeline(Meeting meeting) {
  Heard heard = hold(std::move(meeting), false);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  return std::move(heard.pipeline);
}

void Crew::call(std::string name, Scope scope, c10::function_ref<void()> work) {
  caller_ = std::move(name);
  scope_ = scope;
  place_.clear();
  error_ = nullptr;
  is_known_to_all_ = false;
  // Ranks whose meshes differ would not even agree on whom to meet.
  if (!options_.empty()) exchange(*all_, {}, options_);
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  options_.clear();
  try {
    work();
  } catch (...) {
    if (!is_known_to_all_) report(std::current_exception());
    throw;
  }
}

// A stage's error is the same on all ranks, so that all of them catch it or none does.
void Crew::report(const std::exception_ptr& error) {
  const int rank = all_->world_rank(all_->rank());
  const std::string text =
      concat(caller_, ": rank ", rank, " failed", place_, ": ", comm::describe(error));
  error_ = std::make_exception_ptr(RankError(rank, text));
  try {
    hold({}, true);
  } catch (const RankError&) {  // NOLINT(bugprone-empty-catch): the next call will tell of that
  }
  error_ = nullptr;
  if (!place_.empty()) std::throw_with_nested(RankError(rank, text));
}

std::vector<std::string> Crew::tell_all(std::string_view topic, const std::string& text) {
  std::vector<std::string> own =
      texts_of(meet_pipeline({.topic = topic, .to_pipeline = {{.text = text}}}));
  if (replicas() == 1) return own;
  std::vector<std::string> all;
  for (const comm::Message& each :
       meet({.topic = topic, .to_replicas = {.text = encode(own)}}).replicas) {
    std::ranges::move(decode<std::vector<std::string>>(each.text), std::back_inserter(all));
  }
  return all;
}

// The token tells this pipeline's alarms from those of others.
std::string Crew::decide(std::string_view topic, c10::function_ref<std::string()> decision) {
  std::string text;
  if (rank() == 0 && replica() == 0) {
    const auto busy = all_->keep_busy();
    std::random_device entropy;
    text = encode(std::pair(dispatch::mix_seed(entropy(), entropy()), decision()));
  }
  std::tie(token_, text) = decode<std::pair<uint64_t, std::string>>(tell_all(topic, text)[0]);
  return text;
}

std::vector<double> Crew::pool(const std::vector<double>& numbers) {
  if (replicas() == 1) return numbers;
  std::vector<double> sums(numbers.size());
  for (const comm::Message& each :
       meet({.topic = "counting rows", .to_replicas = {.text = encode(numbers)}}).replicas) {
    std::ranges::transform(sums, decode<std::vector<double>>(each.text), sums.begin(), std::plus());
  }
  return sums;
}

void Crew::begin_run() {
  occasion_ = scope_ == Scope::replicas ? dispatch::mix_seed(token_, ++joint_runs_)
                                        : dispatch::mix_seed(token_ + 1 + replica(), ++own_runs_);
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

}  // namespace headrace::pipeline
