// Saves and loads a checkpoint, on every rank of a team at once.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "headrace/checkpoint/optimizer.h"
#include "headrace/checkpoint/team.h"

namespace headrace::checkpoint {

struct Request {
  std::string caller;  // for errors
  std::filesystem::path folder;
  std::vector<Entry> entries;
  Optimizer optimizer;  // this rank's own, if it has one
};

/// Adds rank 0's `steps` and each rank's default generator. However it ends, the folder holds
/// either what it held before or the whole new checkpoint. Nothing fails after the last `sync`.
void save(const Request& request, int64_t steps, const Team& team = {});

/// Restores the held entries in place, the optimizer and the default generator, and returns the
/// steps. No rank changes anything until all have checked all that they will read. Nothing fails
/// after the last `sync`.
int64_t load(const Request& request, const Team& team = {});

}  // namespace headrace::checkpoint
