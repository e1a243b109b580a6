// Checks skip edges.
#include "headrace/schedule/skip.h"

#include "headrace/base/error.h"

namespace headrace::schedule {

void check_skips(std::string_view call, std::span<const Skip> skips, int stages) {
  for (const Skip& skip : skips) {
    if (skip.from < 0 || skip.from >= skip.to || skip.to >= stages) {
      fail<ArgumentError>(call, ": a skip leads from stage ", skip.from, " to stage ", skip.to,
                          ", but it must lead to a later stage, and the stages are 0 to ",
                          stages - 1, ".");
    }
  }
}

}  // namespace headrace::schedule
