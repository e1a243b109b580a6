// Checks, compares and adds up costs.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "headrace/schedule/costs.h"

namespace headrace::schedule {

/// Throws `ArgumentError`, in the name of `call`, unless `is_cost` holds throughout, each
/// `kept_for_w` is a fraction and each skip joins two of the stages.
void check_costs(std::string_view call, const Costs& costs);

/// Throws `ArgumentError`, in the name of `call`, unless each leads to a later stage that exists.
void check_skips(std::string_view call, std::span<const Skip> skips, int stages);

/// From 0 to 1e100, so that sums and squares stay finite.
bool is_cost(double value);

/// `amount <= limit`, forgiving the rounding of long sums.
inline bool within(double amount, double limit) { return amount <= limit * (1 + 1e-9); }

/// The most memory that a rank holds while it runs `row`.
double peak_memory_of(const std::vector<Action>& row, const Costs& costs);

}  // namespace headrace::schedule
