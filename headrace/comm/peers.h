// One rank's end of a group: messages to and from ranks that share no memory with it.
#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "headrace/comm/transport.h"

namespace headrace::comm {

using Seconds = std::chrono::duration<double>;

inline constexpr Seconds kDefaultTimeout{600};

/// A message that a rank will send or receive.
struct Transfer {
  int peer = 0;
  Tag tag = 0;
  bool is_sent = false;
};

/// What arrives is the receiver's own copy of a message's `text` and `tensors`, with the same
/// strides unless `may_compact`, on the CPU or on the receiver's current accelerator. A tensor may
/// be undefined, empty or sparse. The `note` does not travel, and an `error` arrives as
/// `error_from` gives it. Any thread may call these, and several at once for different peers.
///
/// A peer that is dead or silent breaks the world: each wait, then and later and on every rank,
/// throws a `RankError` that names it.
class Peers : public Transport {
 public:
  /// The number by which errors name a rank.
  [[nodiscard]] virtual int world_rank(int rank) const = 0;
  /// Whether the ranks are threads of one process.
  [[nodiscard]] virtual bool share_a_process() const = 0;

  /// The same messages among some of the ranks, or with another patience for a silent peer.
  [[nodiscard]] virtual std::shared_ptr<Peers> among(const std::vector<int>& ranks) const = 0;
  [[nodiscard]] virtual std::shared_ptr<Peers> with_timeout(Seconds timeout) const = 0;

  /// Whether tags are ignored below and a send blocks until it is received, as in NCCL. Then both
  /// ranks of a pair must ask for their messages in one order, or `follow` one.
  [[nodiscard]] virtual bool is_ordered() const = 0;
  /// Announces all that this rank sends to and receives from these peers next, in an order that
  /// schedule/transfers.h has verified. `send` and `receive` may then come in any order.
  virtual void follow(std::vector<Transfer> order) = 0;
  /// Waits until no message that this rank has sent still reads its tensors.
  virtual void flush() = 0;
  /// As `flush`, for the messages to these ranks only. It is free if those were small.
  virtual void reclaim() = 0;

  /// Tells every rank of the world, ahead of any message, that this occasion has failed. It may not
  /// get through, so it only saves time. Asking is as cheap as an atomic load.
  virtual void raise_alarm(uint64_t occasion) = 0;
  [[nodiscard]] virtual bool is_alarmed(uint64_t occasion) const = 0;

  /// While it is held, this rank is at long work of ours, such as compiling or saving, and peers
  /// wait for it past their timeout as long as its process answers.
  [[nodiscard]] virtual std::shared_ptr<void> keep_busy() = 0;
  /// Breaks the world, for a rank that cannot go on. Its own waits throw `error`.
  virtual void abandon(std::exception_ptr error) = 0;
};

/// The text of any exception, without a C++ backtrace.
std::string describe(const std::exception_ptr& error);

/// A `RankError` that names that rank of the world and holds the error's text. A `RankError` stays
/// as it is.
std::exception_ptr error_from(int world_rank, const std::exception_ptr& error);

}  // namespace headrace::comm
