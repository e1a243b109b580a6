#include "headrace/base/error.h"

#include <iostream>
#include <mutex>
#include <utility>

namespace headrace {
namespace {

struct Warnings {
  std::mutex mutex;
  WarningHandler handler = [](const std::string& message) {
    std::cerr << "headrace: warning: " << message << '\n';
  };
};

Warnings& warnings() {
  static Warnings instance;
  return instance;
}

}  // namespace

WarningHandler set_warning_handler(WarningHandler handler) {
  const std::scoped_lock lock(warnings().mutex);
  return std::exchange(warnings().handler, std::move(handler));
}

void warn(const std::string& message) {
  std::unique_lock lock(warnings().mutex);
  const WarningHandler handler = warnings().handler;
  lock.unlock();
  handler(message);
}

}  // namespace headrace
