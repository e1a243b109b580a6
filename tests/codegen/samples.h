// Loops that between them use all that an emitter can write.
#pragma once

#include <vector>

#include "headrace/codegen/loop.h"
#include "tests/codegen/loops.h"

namespace headrace::codegen {

/// Of a matrix and one number per row: an output like each, and the first's column sums if asked.
inline Loop shape_loop(bool reduces_rows, bool sums_columns) {
  constexpr Type kType = Type::f32;
  Loop loop{.depth = 2};
  const int x = append_input(loop, kType);
  int row = append(loop, Opcode::mul, kType, append_input(loop, kType, Access::broadcast),
                   append(loop, Opcode::scalar, kType, 0));
  if (reduces_rows)
    row = append(loop, Opcode::row_max, kType, append(loop, Opcode::add, kType, x, row));
  int y = append(loop, Opcode::exp, kType, append(loop, Opcode::sub, kType, x, row));
  if (reduces_rows)
    y = append(loop, Opcode::div, kType, y, append(loop, Opcode::row_sum, kType, y));
  loop.outputs = {{y}, {row, Access::broadcast}};
  if (sums_columns) loop.outputs.push_back({.value = y, .accumulates = true});
  return loop;
}

inline std::vector<Loop> four_shapes() {
  return {shape_loop(false, false), shape_loop(true, false), shape_loop(false, true),
          shape_loop(true, true)};
}

/// Every instruction that can be made from a value of the type and a boolean.
inline Loop every_opcode_loop(Type type) {
  Loop loop;
  const int x = append_input(loop, type);
  const int mask = append_input(loop, Type::boolean);
  append(loop, Opcode::scalar, type, 0);
  for (auto opcode = static_cast<size_t>(Opcode::cast); opcode < kOpcodeCount; ++opcode) {
    const auto code = static_cast<Opcode>(opcode);
    for (const Type result : {type, Type::boolean}) {
      append(loop, code, result, code == Opcode::select ? mask : x, x, x);
      if (!is_well_typed(loop.body)) loop.body.pop_back();
    }
  }
  append(loop, Opcode::cast, type, append(loop, Opcode::cast, Type::f64, x));
  for (size_t i = 0; i < loop.body.size(); ++i) loop.outputs.push_back({static_cast<int>(i)});
  return loop;
}

inline std::vector<Loop> every_kind_of_loop() {
  std::vector<Loop> loops = four_shapes();
  for (int type = 0; type <= static_cast<int>(Type::i16); ++type) {
    loops.push_back(every_opcode_loop(static_cast<Type>(type)));
  }
  return loops;
}

}  // namespace headrace::codegen
