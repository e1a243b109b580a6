// A step as one list of instructions for each rank, and the proof that those lists cannot deadlock.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include "headrace/schedule/schedule.h"

namespace headrace::schedule {

/// A message from an F to a later stage's, or from an I to an earlier stage's.
struct Route {
  int from = 0;  // stages
  int to = 0;
  int microbatch = 0;

  bool operator==(const Route&) const = default;
};

/// What a step asks of a schedule.
struct Step {
  int microbatches = 0;  // the first so many
  bool has_forward = true;
  bool has_backward = true;
  bool has_replicas = false;  // over which it sums gradients
  std::vector<Route> routes;

  bool operator==(const Step&) const = default;
};

struct Instruction {
  enum class Kind : std::uint8_t {
    run,   // F, I or W. A sharded stage's collectives are inside it.
    send,  // these two return at once
    recv,
    wait,        // for a receive
    all_reduce,  // the gradients' buckets that no run has issued, and then waits for all
  };

  Kind kind = Kind::run;
  Action action;
  bool ends_backward = false;  // it is the W of a B, and so one action with the last run
  Route route;
  int peer = 0;

  bool operator==(const Instruction&) const = default;
};

using Program = std::vector<Instruction>;

/// `Run 1F0`, `Send 1F0->2F0 to rank 2`.
std::ostream& operator<<(std::ostream& out, const Instruction& instruction);

/// By rank. A message within a rank needs no instruction.
std::vector<Program> assemble(const Schedule& schedule, const Step& step);

/// Proves that the programs end even if each send, receive and all-reduce holds up its rank until
/// its peers have come to theirs. So they also end under NCCL, where each communicator is a queue.
/// They are by replica and then by rank. The shards of a stage must run the same one. Throws
/// `ArgumentError` naming the instruction that does not match or comes too early, or the cycle.
void verify_programs(const std::vector<std::vector<Program>>& programs);

}  // namespace headrace::schedule
