// The building blocks of the named schedules, whose stages go round the ranks or down and back.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "headrace/schedule/placement.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {

// The named schedules as rows, for a search that verifies only the one it keeps.

/// The rows of `make_schedule`, not yet verified.
Rows named_rows(std::string_view name, int ranks, int microbatches,
                std::optional<int> stages_per_rank = {});

// The building block of the families whose stages go round the ranks in a loop.

/// A round of micro-batches goes through one of a rank's stages, then through its next.
enum class Rounds : std::uint8_t {
  /// Rounds of at least one micro-batch per rank, as many and as even as possible.
  shortest,
  /// A single round, and no backward until a rank's forwards are over.
  single,
};

/// Each rank warms up with forwards, then runs a forward and a backward in turn. With three ranks
/// and a `lead` of 1, that is 1F1B:
///
///     rank 0   F0 F1 F2 .  .  B0 F3 B1 .  B2 .  B3
///     rank 1   .  F0 F1 .  B0 F2 B1 F3 B2 .  B3
///     rank 2   .  .  F0 B0 F1 B1 F2 B2 F3 B3
struct Loop {
  Rounds rounds = Rounds::shortest;
  /// How many more forwards each rank warms up with than the next: 1 or 2.
  int lead = 1;
  /// Runs I and W apart, and puts rank r's W's off by r times this many I's.
  std::optional<int> lag = std::nullopt;
};

/// Stage s is on rank s mod `ranks`.
Rows looped_rows(const Loop& loop, int ranks, int stages_per_rank, int microbatches);

// Closes the gaps that a repeating pattern leaves in its warm-up and its cool-down.

/// Which of a rank's W's wait until its I's are placed.
enum class CoolDown : std::uint8_t {
  /// All that no F needs for room: the shortest with equal costs.
  early,
  /// Those after the first W that follows its last F, which leaves slack for messages.
  late,
};

/// Takes the actions tick by tick and moves each to the earliest gap on its rank where it can run,
/// with F, I and W one tick long and B two.
///
/// In `ticks`, each action comes after those it needs, micro-batches are in order, and no rank
/// holds more than `capacity` activations, each from its F to its W. The same is true of the rows.
Rows pack(const std::vector<std::vector<Action>>& ticks, const StageRanks& placement,
          int microbatches, int capacity, CoolDown cool_down);

// The building block of the families whose stages go down the ranks and back up, in a V.

/// The ticks that a path takes to turn: F at the last rank, F into I, and I at the last rank.
using Turns = std::array<int, 3>;

/// The path of one micro-batch, which repeats every six ticks: one for each F, I and W of a rank's
/// two stages. A rank holds a micro-batch for as long as the path is away, so the strides set the
/// memory. See Qi et al., "Pipeline Parallelism with Controllable Memory". With strides 2 and 1:
///
///     rank 0   F . . . . . . F . . . I . . . . . . I
///     rank 1   . . F . . . F . . . . . . I . . . I
///     rank 2   . . . . F F . . . . . . . . . I I
struct Vee {
  /// The ticks from one rank to the next, away from rank 0 and back towards it.
  int down = 1;
  int up = 1;
  /// By default those that hold the least memory.
  std::optional<Turns> turns = std::nullopt;
  CoolDown cool_down = CoolDown::early;
  /// The steady state runs B's, each paired with an F of the rank's other stage. The path must
  /// leave the tick after each I free.
  bool paired = false;
};

/// Rank r holds stages r and 2 * `ranks` - 1 - r.
Rows vee_rows(const Vee& vee, int ranks, int microbatches);

}  // namespace headrace::schedule
