// A library that the build does not know about, found when the program runs.
#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <string>
#include <vector>

#include "headrace/base/error.h"

namespace headrace::codegen {

/// It is never closed.
class SharedLibrary {
 public:
  /// The first of `names` that is already loaded, else the first that can be.
  explicit SharedLibrary(const std::vector<std::string>& names) {
    for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
      for (const std::string& name : names) {
        if (handle_ == nullptr) handle_ = dlopen(name.c_str(), mode);
      }
    }
  }

  [[nodiscard]] bool is_loaded() const { return handle_ != nullptr; }

  /// The file that gives `function`. Empty if none does.
  [[nodiscard]] std::filesystem::path path_of(const char* function) const {
    Dl_info info{};
    return is_loaded() && dladdr(dlsym(handle_, function), &info) != 0 ? info.dli_fname : "";
  }

  /// The arguments must have exactly the types of the C function's parameters.
  template <class Result = int, class... Arguments>
  Result call(const char* function, Arguments... arguments) const {
    void* symbol = is_loaded() ? dlsym(handle_, function) : nullptr;
    if (symbol == nullptr) fail("No library with the function ", function, " could be loaded.");
    return reinterpret_cast<Result (*)(Arguments...)>(symbol)(arguments...);
  }

 private:
  void* handle_ = nullptr;
};

}  // namespace headrace::codegen
