#include "headrace/comm/launcher.h"

#include <cstdlib>

namespace headrace::comm {

std::optional<Group> launched_group() {
  for (const char* variable : {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"}) {
    if (std::getenv(variable) != nullptr) {
      fail(variable, " is set, so a launcher started this process, but it cannot be joined.");
    }
  }
  return std::nullopt;
}

}  // namespace headrace::comm
