// Messages of any size and kind, as bytes and among all the ranks of a communicator.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/comm/communicator.h"
#include "headrace/comm/transport.h"

namespace headrace::comm {

// A message as bytes that describe themselves, for where the receiver cannot know its shapes.

struct PackedMessage {
  /// Text, the types of tensors, and the bytes of small ones.
  std::string record;
  /// The bytes of the other tensors. At the sender they are not copies.
  std::vector<at::Tensor> bodies;
};

struct Inlining {
  int64_t bytes = 0;             // to which a record may grow by taking in tensors
  bool from_any_device = false;  // for which the host waits
};

/// If a tensor cannot travel, the result carries that error. Errors name `world_rank`.
PackedMessage pack(const Message& message, int world_rank, Inlining inlining);

/// With memory to receive its bodies into.
PackedMessage expect_bodies(std::string_view record);

/// The message's `text` and `tensors`, with the same strides unless `may_compact`, on the CPU or on
/// this thread's current accelerator. A tensor may be undefined, empty or sparse. The `note` does
/// not travel, and an `error` arrives as a `RankError`.
Message unpack(const PackedMessage& packed);

/// The record's size and then as much of it as fits, in a tensor of that many bytes.
at::Tensor padded(std::string_view record, int64_t bytes);
/// How many it takes for all of the record that such bytes begin with.
int64_t padded_size(std::string_view bytes);
/// Of a vector of bytes on the CPU.
std::string_view text_of(const at::Tensor& bytes);

// Messages of any size and kind among all the ranks of a communicator, for what a step's program
// does not cover. Ranks that have come apart still match each other's first collective, and so can
// tell each other. In a steady state, small messages take only that one.

/// `sent` has one message for all, or one for each rank. Returns what each has sent to this one, as
/// `unpack` gives it. It hands on their errors and does not throw them. This rank's own comes back
/// as it is.
std::vector<Message> exchange(const Communicator& communicator, std::vector<Message> sent);

/// The first rank's.
Message broadcast(const Communicator& communicator, const Message& message);

}  // namespace headrace::comm
