// What is wrong with a file, said by code that does not know which call is reading it.
#pragma once

#include <filesystem>
#include <string_view>

#include "headrace/base/error.h"

namespace headrace::checkpoint {

class Refusal : public Error {
 public:
  using Error::Error;
};

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail<Refusal>(parts...);
}

template <class... Parts>
[[noreturn]] void refuse_damaged(const std::filesystem::path& file, const Parts&... parts) {
  refuse(file, " is damaged: ", parts..., ". Restore it from a copy.");
}

/// Runs `work`, and names `caller` in its refusals and in the file system's errors.
template <class Work>
auto on_behalf_of(std::string_view caller, const Work& work) {
  try {
    return work();
  } catch (const Refusal& refusal) {
    fail<ArgumentError>(caller, ": ", refusal.what());
  } catch (const std::filesystem::filesystem_error& error) {
    fail(caller, ": ", error.path1(), ": ", error.code().message(), '.');
  }
}

}  // namespace headrace::checkpoint
