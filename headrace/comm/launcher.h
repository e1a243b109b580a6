// Joins the processes that a launcher started, and leaves them when this one exits.
#pragma once

#include <memory>
#include <optional>

#include "headrace/comm/group.h"

namespace headrace::comm {

/// Nothing if no launcher started this process. Throws `Error` for one that it cannot join.
std::optional<Group> launched_group();

}  // namespace headrace::comm
