// Takes the messages between ranks on one machine off their line, and through shared memory.
#pragma once

#include <memory>

#include "headrace/comm/line.h"

namespace headrace::comm {

/// `line` is a duplex one. It keeps the other peers, the frames that are not messages, and the task
/// of noticing that a peer is lost. It comes back as it is if HEADRACE_SHARED_MEMORY is 0, or if
/// the system has no such memory to give. Ranks need not agree on that.
std::unique_ptr<Line> with_shortcuts(std::unique_ptr<Line> line, int rank, int ranks);

}  // namespace headrace::comm
