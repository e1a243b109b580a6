// Errors as they pass between ranks.
#pragma once

#include <exception>
#include <string>

#include "headrace/comm/group.h"

namespace headrace::comm {

/// The text of any exception, without a C++ backtrace.
std::string describe(const std::exception_ptr& error);

/// One that names that rank of the world and holds the error's text. A `RankError` stays as it is.
RankError error_from(int world_rank, const std::exception_ptr& error);

template <class Kind>
bool is_a(const std::exception_ptr& error) {
  if (!error) return false;
  try {
    std::rethrow_exception(error);
  } catch (const Kind&) {
    return true;
  } catch (...) {
    return false;
  }
}

}  // namespace headrace::comm
