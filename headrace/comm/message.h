// A message as bytes that describe themselves, for where the receiver cannot know its shapes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/comm/transport.h"

namespace headrace::comm {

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

}  // namespace headrace::comm
