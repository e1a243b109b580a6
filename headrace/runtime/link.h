// The transport of a rank's program where the other ranks are other processes.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <optional>

#include "headrace/comm/communicator.h"
#include "headrace/comm/message.h"
#include "headrace/runtime/loop.h"

namespace headrace::runtime {

/// For one run of a program. Where the tasks know a message's types, only its tensors travel, and
/// the host never waits for a device. Otherwise a header goes ahead that describes them.
class Link final : public comm::Transport {
 public:
  Link(const comm::Communicator& communicator, const Tasks& tasks)
      : communicator_(communicator), tasks_(tasks) {}

  [[nodiscard]] int rank() const override { return communicator_.rank(); }
  [[nodiscard]] int ranks() const override { return communicator_.ranks(); }
  void expect(int peer, comm::Tag tag) override;
  void send(int peer, comm::Tag tag, comm::Message message) override;
  comm::Message receive(int peer, comm::Tag tag) override;

  /// Waits for all that it has issued.
  void finish();

 private:
  struct Incoming {
    int peer = 0;
    comm::Tag tag = 0;
    at::Tensor header;  // until it has been read
    std::vector<comm::Request> requests;
    std::optional<comm::PackedMessage> packed;
    std::vector<at::Tensor> tensors;  // if their types are known
    uint64_t confirms = 0;            // once it has come, so many sends to its peer have been taken
  };
  struct Peer {
    std::deque<std::vector<comm::Request>> sends;  // that may still read their tensors
    uint64_t sent = 0;
    uint64_t opened = 0;  // of its messages with a header
  };

  [[nodiscard]] const std::vector<dispatch::TensorType>* types_of(comm::Tag tag) const;
  void open(Incoming& incoming);
  void open_all();
  void release_sends(Peer& peer, uint64_t confirmed);

  const comm::Communicator& communicator_;
  const Tasks& tasks_;
  std::list<Incoming> incoming_;  // in the order of their receives
  std::map<int, Peer> peers_;
};

/// Runs this rank's program. Whether it returns or throws, nothing is under way afterwards.
std::vector<schedule::Interval> run_program(const comm::Communicator& communicator,
                                            const schedule::Program& program, const Tasks& tasks,
                                            const LoopHooks& hooks);

}  // namespace headrace::runtime
