// Tells the user, on standard error, how far work has come that takes more than a few seconds.
#pragma once

#include <chrono>
#include <string>
#include <string_view>

namespace headrace {

/// For this thread, while it lives. Within another one it does nothing.
class Progress {
 public:
  /// `task` is such as "planning". An empty one keeps quiet.
  explicit Progress(std::string task);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Prints a line if the last was long enough ago. HEADRACE_PROGRESS=0 turns that off.
  static void note(std::string_view state);

 private:
  std::string task_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::chrono::steady_clock::time_point last_ = start_;
};

}  // namespace headrace
