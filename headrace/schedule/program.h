// A step as one list of instructions for each rank, and the proof that those lists cannot deadlock.
#pragma once

#include <compare>
#include <cstdint>
#include <iosfwd>
#include <span>
#include <string>
#include <vector>

#include "headrace/schedule/schedule.h"

namespace headrace::schedule {

/// A message from an F to a later stage's, or from an I to an earlier stage's.
struct Route {
  int from = 0;  // stages
  int to = 0;
  int microbatch = 0;

  auto operator<=>(const Route&) const = default;
};

/// Among a stage's counterparts along one axis of the mesh.
struct Collective {
  enum class Kind : std::uint8_t { all_gather, reduce_scatter, all_reduce, all_to_all };
  enum class Axis : std::uint8_t { replicas, shards };

  Action action;  // that issues it
  Kind kind = Kind::all_reduce;
  Axis axis = Axis::replicas;
  int bucket = -1;  // among the rank's, if it carries weights or their gradients

  bool operator==(const Collective&) const = default;
};

/// What a step asks of a schedule.
struct Step {
  int microbatches = 0;  // the first so many
  bool has_forward = true;
  bool has_backward = true;
  std::vector<Route> routes;
  std::vector<Collective> collectives;  // each action's in their order

  bool operator==(const Step&) const = default;
};

struct Instruction {
  enum class Kind : std::uint8_t {
    run,   // F, I or W
    send,  // these two return at once
    recv,
    wait,        // for a receive
    collective,  // which the last run has issued as its steps came to it, unless it has failed
  };

  Kind kind = Kind::run;
  Action action;
  bool ends_backward = false;  // it is the W of a B, and so one action with the last run
  Route route;
  int peer = 0;
  Collective collective;

  bool operator==(const Instruction&) const = default;
};

using Program = std::vector<Instruction>;

/// `Run 1F0`, `Send 1F0->2F0 to rank 2`.
std::ostream& operator<<(std::ostream& out, const Instruction& instruction);

/// The rank's F, I and W that the step has, in order.
std::vector<Action> runs_of(const Schedule& schedule, int rank, const Step& step);

/// By rank. A message within a rank needs no instruction.
std::vector<Program> assemble(const Schedule& schedule, const Step& step);

// Replicas may have other micro-batches and routes. If each assembled its own programs, their
// orders could disagree, and a collective between them close a cycle.

/// A step with the micro-batches and routes of them all.
Step joint_step(std::span<const Step> steps);

/// Takes from the joint step's programs the runs and messages that a replica's `own` lacks.
void narrow_programs(std::vector<Program>& programs, const Step& own);

/// Proves that the programs end even if each send, receive and collective holds up its rank until
/// its peers have come to theirs. So they also end under NCCL, where each communicator is a queue.
/// They are by replica, then by one of so many `shards`, and then by rank. Throws `ArgumentError`
/// naming the instruction that does not match or comes too early, or the cycle.
void verify_programs(const std::vector<std::vector<Program>>& programs, int shards = 1);

}  // namespace headrace::schedule
