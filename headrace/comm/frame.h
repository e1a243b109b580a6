// A message as bytes that describe themselves.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "headrace/comm/transport.h"

namespace headrace::comm {

struct Frame {
  enum class Kind : std::uint8_t {
    message,
    alarm,      // the tag is the occasion
    roll_call,  // asks for a status
    status,
    verdict,     // the world is broken
    farewell,    // the tag counts the messages that the rank sent before it left
    hang_up,     // the last frame on a wire
    invitation,  // the record is the address of the rank's shared memory
  };

  Kind kind = Kind::message;
  Tag tag = 0;
  /// Text, the types of tensors, and the bytes of small ones.
  std::string record;
  /// The bytes of the other tensors. At the sender they are not copies.
  std::vector<at::Tensor> bodies;
  /// What must have happened before the bodies on accelerators are read.
  std::shared_ptr<const std::vector<c10::Event>> ready;
  /// Dropped once the frame has left, or never will.
  std::shared_ptr<void> receipt;
};

/// A record grows to about this size by taking in tensors.
inline constexpr int64_t kInlineBytes = 32 * 1024;

/// If a tensor cannot travel, the frame carries that error. Errors name `world_rank`.
Frame pack(Tag tag, const Message& message, int world_rank);

/// A tensor that left an accelerator goes to this thread's current one of that kind.
Message unpack(const Frame& frame);

/// For a receiver in this process.
void copy_bodies(Frame& frame);

/// Uninitialised.
at::Tensor allocate_bytes(int64_t count, c10::Device device);

}  // namespace headrace::comm
