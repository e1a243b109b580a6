// What the schedule tests share.
#pragma once

#include <gmock/gmock.h>

#include <initializer_list>
#include <map>
#include <random>
#include <sstream>
#include <string>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/costs.h"
#include "headrace/schedule/walk.h"

namespace headrace::schedule {

/// One string per rank, such as "0F0 0B0".
inline Rows rows_from(std::initializer_list<const char*> lines) {
  Rows rows;
  for (const char* line : lines) {
    std::istringstream cells(line);
    auto& row = rows.emplace_back();
    Action action;
    for (char pass = 0; cells >> action.stage >> pass >> action.microbatch;) {
      action.pass = static_cast<Pass>(std::string_view("FIWB").find(pass));
      row.push_back(action);
    }
  }
  return rows;
}

/// The message of the `ArgumentError` that `call` throws.
template <class Call>
std::string refusal_of(Call call) {
  try {
    call();
  } catch (const ArgumentError& error) {
    return error.what();
  }
  return "nothing was thrown";
}

/// A B counts as an I and a W.
inline bool takes_microbatches_in_order(const Schedule& schedule) {
  std::map<std::pair<int, Pass>, int> next;
  for (const auto& row : schedule.rows()) {
    for (const auto& [stage, pass, microbatch] : row) {
      const bool both = pass == Pass::backward;
      if (microbatch != next[{stage, both ? Pass::input_gradient : pass}]++ ||
          (both && microbatch != next[{stage, Pass::weight_gradient}]++)) {
        return false;
      }
    }
  }
  return true;
}

inline int draw_between(std::mt19937& random, int low, int high) {
  return std::uniform_int_distribution(low, high)(random);
}

/// Uneven, with some zeros, with sums that round and with a skip.
inline Costs draw_costs(std::mt19937& random, int stages) {
  const auto tenths = [&](int most) { return draw_between(random, 0, most) / 10.0; };
  Costs costs{.latency = tenths(5)};
  for (int stage = 0; stage < stages; ++stage) {
    costs.stages.push_back({tenths(20), tenths(20), tenths(20), tenths(20), tenths(10)});
  }
  if (stages > 2) {
    const int from = draw_between(random, 0, stages - 3);
    costs.skips.push_back({from, draw_between(random, from + 2, stages - 1), tenths(40)});
  }
  return costs;
}

}  // namespace headrace::schedule
