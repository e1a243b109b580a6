// The building block of the families whose stages go round the ranks in a loop.
#pragma once

#include <cstdint>
#include <optional>

#include "headrace/schedule/walk.h"

namespace headrace::schedule {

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

}  // namespace headrace::schedule
