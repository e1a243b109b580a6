// PyTorch's schedule CSV, which `Schedule::from_csv` and `Schedule::load` read.
#pragma once

#include <cstddef>
#include <string_view>

namespace headrace::schedule {

/// Room for the `csv()` of any schedule within the limits of sizes.h.
inline constexpr size_t kMaxCsvBytes = size_t{256} << 20U;

/// Whether `text` holds a line break or a comma, or is one cell such as `0F0`.
bool looks_like_csv(std::string_view text);

}  // namespace headrace::schedule
