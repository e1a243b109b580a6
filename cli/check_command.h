// `headrace check`: verifies, times and prints a schedule that was written elsewhere.
#pragma once

#include <filesystem>
#include <string>

#include "cli/request.h"

namespace headrace::cli {

struct CheckRequest {
  std::filesystem::path file;
  TimingRequest timing;
  OutputRequest output;
};

/// What to print. Throws `ArgumentError` for a file that is not a valid schedule.
std::string run_check(const CheckRequest& request);

}  // namespace headrace::cli
