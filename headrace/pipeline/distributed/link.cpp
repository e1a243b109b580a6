#include "headrace/pipeline/distributed/link.h"

#include <utility>

#include "headrace/schedule/transfers.h"

namespace headrace::pipeline {
namespace {

std::vector<schedule::Route> routes_of(const Tasks& tasks, Passes passes) {
  std::vector<schedule::Route> routes;
  for (const Pass pass : {Pass::forward, Pass::input_gradient}) {
    if (passes == (pass == Pass::forward ? Passes::backward : Passes::forward)) continue;
    for (int i = 0; i < std::ssize(tasks); ++i) {
      for (int from = 0; from < std::ssize(tasks[i]); ++from) {
        for (const int to : tasks[i][from]->receivers(pass))
          routes.push_back({.from = from, .to = to, .microbatch = i});
      }
    }
  }
  return routes;
}

}  // namespace

Link::Link(comm::Peers& peers, const Schedule& schedule, const Tasks& tasks, Passes passes)
    : peers_(peers) {
  if (!peers.is_ordered()) return;
  const auto order = schedule::order_transfers(schedule, routes_of(tasks, passes));
  schedule::verify_transfers(schedule, order);
  std::vector<comm::Transfer> transfers;
  for (const auto [from, to, microbatch] : order[peers.rank()]) {
    const bool is_sent = schedule.rank_of(from) == peers.rank();
    transfers.push_back({.peer = schedule.rank_of(is_sent ? to : from),
                         .tag = tag_of(schedule, from, to, microbatch),
                         .is_sent = is_sent});
  }
  peers.follow(std::move(transfers));
}

void Link::send(int peer, comm::Tag tag, comm::Message message) {
  if (peer == rank()) {
    own_[tag] = std::move(message);
  } else {
    peers_.send(peer, tag, std::move(message));
  }
}

comm::Message Link::receive(int peer, comm::Tag tag) {
  return peer == rank() ? std::move(own_.extract(tag).mapped()) : peers_.receive(peer, tag);
}

}  // namespace headrace::pipeline
