#include "headrace/base/interrupt.h"

#include <utility>

namespace headrace {
namespace {

std::function<void()>& interrupt_check() {
  static std::function<void()> check = [] {};
  return check;
}

}  // namespace

void set_interrupt_check(std::function<void()> check) { interrupt_check() = std::move(check); }

void check_interrupt() { interrupt_check()(); }

}  // namespace headrace
