// Wires between threads, on which a send ends only when it is received.
#pragma once

#include <memory>
#include <vector>

#include "headrace/comm/wire.h"

namespace headrace::comm {

/// One for each rank. As in NCCL, only the oldest operations of a pair can meet, so two sends or
/// two receives that face each other wait for good, and their sizes must be equal.
std::vector<std::shared_ptr<Wire>> memory_wires(int ranks);

}  // namespace headrace::comm
