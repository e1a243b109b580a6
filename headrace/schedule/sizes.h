// The largest schedule that is accepted, so that a mistyped size fails at once.
#pragma once

#include <cstdint>
#include <string_view>

namespace headrace::schedule {

inline constexpr std::int64_t kMaxStages = 65'536;
/// Stages times micro-batches.
inline constexpr std::int64_t kMaxForwards = 4'194'304;

/// What "auto" tries unless it is told a number.
inline constexpr int kMostSearchedStagesPerRank = 4;

/// Throws `ArgumentError`, in the name of `call`, unless the sizes are positive, give each rank a
/// stage and are within the limits.
void check_sizes(std::string_view call, int ranks, std::int64_t stages, std::int64_t microbatches);

/// The same for `stages_per_rank` stages on each rank.
void check_even_sizes(std::string_view call, int ranks, int stages_per_rank, int microbatches);

/// The most that the limits allow, for positive sizes.
int most_stages_per_rank(int ranks, int microbatches);

}  // namespace headrace::schedule
