#include "headrace/comm/errors.h"

#include <c10/util/Exception.h>

namespace headrace::comm {

std::string describe(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& caught) {
    return caught.what_without_backtrace();
  } catch (const std::exception& caught) {
    return caught.what();
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

RankError error_from(int world_rank, const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const RankError& named) {
    return named;
  } catch (...) {
    return {world_rank, concat("Rank ", world_rank, " failed: ", describe(error))};
  }
}

}  // namespace headrace::comm
