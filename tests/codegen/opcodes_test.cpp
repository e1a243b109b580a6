// Malformed loops are refused before any source is written.
#include "headrace/codegen/loop.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "headrace/base/error.h"
#include "tests/codegen/loops.h"

namespace headrace::codegen {
namespace {

void expect_refused(const Loop& loop, const std::string& message) {
  EXPECT_THAT([&] { verify(loop); },
              testing::ThrowsMessage<ArgumentError>(testing::HasSubstr(message)));
}

/// Loads an f32, an f64 and a boolean first.
Loop loop_ending_in(const Instruction& last) {
  Loop loop;
  for (const Type type : {Type::f32, Type::f64, Type::boolean}) append_input(loop, type);
  loop.body.push_back(last);
  return loop;
}

TEST(VerifyLoop, RefusesIndicesOutOfRange) {
  expect_refused(loop_ending_in({Opcode::add, Type::f32, 0, 3}),
                 "instruction 3 (add) reads instruction 3, which does not come before it.");
  expect_refused(loop_ending_in({Opcode::load, Type::f32, 3}),
                 "input 3, but the loop has 3 inputs");
  expect_refused(loop_ending_in({Opcode::scalar, Type::f32}), "reads scalar -1");
  expect_refused(Loop{.outputs = {Output{}}}, "instruction 0, but the loop has 0 instructions");
  expect_refused(Loop{.depth = 0}, "use depth 1 and size 1");
}

TEST(VerifyLoop, RefusesTypesThatDoNotSuitTheOpcode) {
  expect_refused(loop_ending_in({Opcode::add, Type::f32, 0, 1}),
                 "(add) cannot make f32 from (f32, f64). Insert a cast.");
  expect_refused(loop_ending_in({Opcode::neg, Type::boolean, 2}), "boolean from (boolean)");
  expect_refused(loop_ending_in({Opcode::less, Type::f32, 0, 0}), "f32 from (f32, f32)");
  expect_refused(loop_ending_in({Opcode::select, Type::f32, 0, 0, 0}), "from (f32, f32, f32)");
  expect_refused(loop_ending_in({Opcode::load, Type::f32, 1}), "is f32, but input 1 is f64");
}

}  // namespace
}  // namespace headrace::codegen
