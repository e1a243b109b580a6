// The source must build for vectors that this machine would not choose, or cannot run.
#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "headrace/base/text.h"
#include "headrace/codegen/cpp_emitter.h"
#include "tests/codegen/samples.h"

namespace headrace::codegen {
namespace {

TEST(InstructionSets, EveryShapeOpcodeAndTypeCompilesForSseAndAvx512) {
#ifndef __x86_64__
  GTEST_SKIP() << "The compiler is not for x86-64.";
#endif
  std::vector<CppKernel> kernels;
  for (const Loop& loop : every_kind_of_loop()) kernels.push_back(emit_cpp(loop));
  const ScratchFolder folder(std::filesystem::temp_directory_path());
  for (const auto& [flags, bytes] : {std::pair("-mno-avx", 16), std::pair("-mavx512f -mfma", 64)}) {
    write_file(folder.path() / "all.cpp",
               concat(cpp_source_file(kernels), "static_assert(VECTOR_BYTES == ", bytes, ");\n"));
    const HostCompiler compiler(concat("c++ ", flags));
    EXPECT_NO_THROW(
        compiler.build(folder.path() / "all.cpp", folder.path() / concat(bytes, ".so")));
  }
}

}  // namespace
}  // namespace headrace::codegen
