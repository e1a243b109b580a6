// Messages of any size and kind among all the ranks of a communicator, for what a step's program
// does not cover. Ranks that have come apart still match each other's first collective, and so can
// tell each other. In a steady state, small messages take only that one.
#pragma once

#include <vector>

#include "headrace/comm/communicator.h"
#include "headrace/comm/transport.h"

namespace headrace::comm {

/// `sent` has one message for all, or one for each rank. Returns what each has sent to this one, as
/// `unpack` gives it. It hands on their errors and does not throw them. This rank's own comes back
/// as it is.
std::vector<Message> exchange(const Communicator& communicator, std::vector<Message> sent);

/// The first rank's.
Message broadcast(const Communicator& communicator, const Message& message);

}  // namespace headrace::comm
