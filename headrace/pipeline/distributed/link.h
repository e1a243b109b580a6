// The transport of a rank's row where the other ranks are other processes.
#pragma once

#include <map>

#include "headrace/comm/peers.h"
#include "headrace/pipeline/runtime.h"

namespace headrace::pipeline {

/// What a rank sends to itself arrives as it is.
class Link final : public comm::Transport {
 public:
  /// Gives an ordered transport the verified order of the tasks' messages.
  Link(comm::Peers& peers, const Schedule& schedule, const Tasks& tasks, Passes passes);

  [[nodiscard]] int rank() const override { return peers_.rank(); }
  [[nodiscard]] int ranks() const override { return peers_.ranks(); }
  void send(int peer, comm::Tag tag, comm::Message message) override;
  comm::Message receive(int peer, comm::Tag tag) override;

 private:
  comm::Peers& peers_;
  std::map<comm::Tag, comm::Message> own_;
};

}  // namespace headrace::pipeline
