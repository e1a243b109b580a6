// A frame on a wire: a head of known size, and then the parts whose sizes the head gives.
//
//   head      [ kind | tag | lengths | table, if it fits ]
//   table     [ the size of each body | record ]
//   bodies    [ ... ] [ ... ]
#pragma once

#include <vector>

#include "headrace/comm/frame.h"
#include "headrace/comm/wire.h"

namespace headrace::comm {

struct HeadSize {
  int64_t bytes = 0;
  bool is_padded = false;  // for a wire on which a send must fill its receive
};

/// What to send, in order. Bodies are copied only if they are on another device.
std::vector<at::Tensor> parts_of(const Frame& frame, HeadSize size, c10::Device device);

/// Takes a head that has arrived, and receives the table if that is apart. The frame's bodies are
/// allocated, and are the next things to receive.
Frame frame_after(const at::Tensor& head, Wire& wire, int peer);

}  // namespace headrace::comm
