// The routines, for the instruction set of the source file that includes this.
#pragma once

#include "headrace/linalg/attention.h"
#include "headrace/linalg/gemm.h"

namespace headrace::linalg {

template <class Isa>
constexpr Routines routines_for() {
  return {.multiply = Multiplication<Isa>::multiply,
          .sum_rows = Multiplication<Isa>::sum_rows,
          .attend = Head<Isa>::attend,
          .attend_backward = Head<Isa>::attend_backward};
}

}  // namespace headrace::linalg
