// Checks the sizes of a schedule before anything is allocated for it.
#include "headrace/schedule/sizes.h"

#include <algorithm>

#include "headrace/base/error.h"

namespace headrace::schedule {

void check_sizes(std::string_view call, int ranks, std::int64_t stages, std::int64_t microbatches) {
  if (ranks < 1) {
    fail<ArgumentError>(call, ": ranks is ", ranks, " but must be at least 1.");
  }
  if (microbatches < 1) {
    fail<ArgumentError>(call, ": microbatches is ", microbatches, " but must be at least 1.");
  }
  if (stages < ranks) {
    fail<ArgumentError>(call, ": ", counted(stages, "stage"), " cannot occupy ",
                        counted(ranks, "rank"), ". Use fewer ranks or more stages.");
  }
  if (stages > kMaxStages) {
    fail<ArgumentError>(call, ": ", stages, " stages are over the limit of ", kMaxStages,
                        ". Use fewer ranks or stages.");
  }
  if (microbatches > kMaxForwards / stages) {
    fail<ArgumentError>(call, ": ", counted(stages, "stage"), " times ", microbatches,
                        " micro-batches is over the limit of ", kMaxForwards, ". Use at most ",
                        kMaxForwards / stages, " micro-batches.");
  }
}

void check_even_sizes(std::string_view call, int ranks, int stages_per_rank, int microbatches) {
  if (stages_per_rank < 1) {
    fail<ArgumentError>(call, ": stages per rank is ", stages_per_rank, " but must be at least 1.");
  }
  check_sizes(call, ranks, std::int64_t{ranks} * stages_per_rank, microbatches);
}

int most_stages_per_rank(int ranks, int microbatches) {
  return static_cast<int>(std::min(kMaxStages, kMaxForwards / microbatches) / ranks);
}

}  // namespace headrace::schedule
