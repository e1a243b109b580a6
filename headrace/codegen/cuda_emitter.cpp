// Writes a loop nest as tasks: one element for a thread, or one row for a block if rows are
// reduced.
#include "headrace/codegen/cuda_emitter.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include "headrace/codegen/cuda_instructions.h"
#include "headrace/codegen/digest.h"
#include "headrace/codegen/opcodes.h"
#include "headrace/codegen/source_writer.h"
#include "headrace/codegen/staging.h"

namespace headrace::codegen {
namespace {

int count_scalars(const Loop& loop) {
  int count = 0;
  for (const Instruction& instruction : loop.body) {
    if (instruction.opcode == Opcode::scalar) count = std::max(count, instruction.a + 1);
  }
  return count;
}

/// A task also takes the same element or row of each term in one block of them. So one thread makes
/// all the additions to a sum, in order.
///
///   for each task of this thread or block, and each of its terms:
///     pointers
///     for each pass:  values of the row, then this thread's elements, then the block's reductions
class GridWriter : SourceWriter {
 public:
  explicit GridWriter(const Loop& loop)
      : loop_(&loop),
        staging_(stage(loop, /*keeps_costly=*/false)),
        reduces_(reduces_rows(loop.body)),
        outer_(reduces_ ? loop.depth - loop.row_depth : loop.depth),
        operands_(named_operands(loop)) {}

  std::string function_body() {
    write_arguments();
    write_values(staging_.launch_values);
    line("const int64 row = ", product(outer_, loop_->depth), ";");
    line("const int64 width = ", product(0, outer_), " / terms;");
    line("const int64 tasks = (terms + ", kTermsPerBlock - 1, ") / ", kTermsPerBlock, " * width;");
    open(reduces_ ? "for (int64 task = blockIdx.x; task < tasks; task += gridDim.x) {"
                  : "for (int64 task = thread_in_grid(); task < tasks; task += grid_size()) {");
    line("const int64 block = task / width, start = block * ", kTermsPerBlock, ";");
    open("for (int64 term = start; term < terms && term < start + ", kTermsPerBlock, "; ++term) {");
    write_task();
    close();
    close();
    return text();
  }

 private:
  void write_arguments() {
    const size_t count = operands_.size();
    line("const int64 terms = arguments.words[0];");
    line("const int64* const data = arguments.words + 1;");
    line("const int64* const block_bytes = data + ", count, ";");
    line("const int64* const sizes = block_bytes + ", count, ";");
    line("const int64* const strides = sizes + ", loop_->depth, ";");
    line("const int64* const scalars = strides + ", count * loop_->depth, ";");
  }

  void write_task() {
    write_indices("term * width + task % width", 0, outer_);
    for (const NamedOperand& operand : operands_) {
      line("auto* const ", operand.name, " = (", cuda_element_type(operand.type), "*)(data[",
           operand.index, "] + block * block_bytes[", operand.index, "])",
           offset(operand, 0, outer_), ";");
    }
    for (const Pass& pass : staging_.passes) {
      write_values(pass.row_values);
      write_pass(pass);
    }
    write_values(staging_.last_row_values);
    for (size_t i = 0; i < loop_->outputs.size(); ++i) {
      if (loop_->outputs[i].access != Access::broadcast) continue;
      line("if (", reduces_ ? "threadIdx.x" : concat("i", outer_ - 1), " == 0) store(out", i, ", v",
           loop_->outputs[i].value, ");");
    }
  }

  void write_pass(const Pass& pass) {
    for (const int value : pass.reductions) line("auto r", value, " = ", expression(value), ";");
    open(reduces_ ? "for (int64 j = threadIdx.x; j < row; j += blockDim.x) {" : "{");
    write_indices("j", outer_, loop_->depth);
    for (const int value : pass.loads) {
      line("const auto v", value, " = load(", element(loop_->body[value].a), ");");
    }
    write_values(pass.element_values);
    for (const int value : pass.reductions) line("r", value, ".add(v", loop_->body[value].a, ");");
    if (&pass == &staging_.passes.back()) write_stores();
    close();
    for (const int value : pass.reductions)
      line("const auto v", value, " = across_block(r", value, ");");
  }

  void write_stores() {
    for (size_t i = 0; i < loop_->outputs.size(); ++i) {
      const Output& output = loop_->outputs[i];
      if (output.access == Access::broadcast) continue;
      const std::string place = element(loop_->inputs.size() + i);
      line("store(", place, ", ", output.accumulates ? concat("load(", place, ") + ") : "", "v",
           output.value, ");");
    }
  }

  void write_indices(std::string_view count, int from, int to) {
    if (from == to) return;
    line("int64 i", from, " = ", count, ";");
    for (int d = to - 1; d > from; --d) {
      line("const int64 i", d, " = i", from, " % sizes[", d, "];");
      line("i", from, " /= sizes[", d, "];");
    }
  }

  void write_values(const std::vector<int>& values) {
    for (const int value : values) {
      line("const ", name_of(loop_->body[value].type), " v", value, " = ", expression(value), ";");
    }
  }

  [[nodiscard]] std::string element(size_t operand) const {
    return operands_[operand].name + offset(operands_[operand], outer_, loop_->depth);
  }

  [[nodiscard]] std::string offset(const NamedOperand& operand, int from, int to) const {
    return operand.offset(loop_->depth, from, to);
  }

  static std::string product(int from, int to) {
    std::string factors = "1";
    for (int d = from; d < to; ++d) factors += concat(" * sizes[", d, "]");
    return factors;
  }

  [[nodiscard]] std::string expression(int value) const {
    return cuda_expression(loop_->body[value]);
  }

  const Loop* loop_;
  Staging staging_;
  bool reduces_;
  int outer_;  // how many loops are outside a task
  std::vector<NamedOperand> operands_;
};

}  // namespace

CudaKernel emit_cuda(const Loop& loop) {
  verify(loop);
  const size_t operands = loop.inputs.size() + loop.outputs.size();
  const size_t words = 1 + (operands * (2 + loop.depth)) + loop.depth + count_scalars(loop);
  const std::string unnamed = concat("(const Arguments<", words, "> arguments) {\n",
                                     GridWriter(loop).function_body(), "}\n");
  const std::string name = "cuda_kernel_" + digest(cuda_prelude() + unnamed);
  return {.name = name, .definition = concat("extern \"C\" __global__ void ", name, unnamed)};
}

std::string cuda_source_file(std::span<const CudaKernel> kernels) {
  std::string code = cuda_prelude();
  for (const CudaKernel& kernel : kernels) code += '\n' + kernel.definition;
  return code;
}

std::vector<std::int64_t> cuda_arguments(const CudaCall& call) {
  std::vector<std::int64_t> words{call.terms};
  for (void* address : call.data) words.push_back(std::bit_cast<std::int64_t>(address));
  for (const auto part : {call.block_bytes, call.sizes, call.strides}) {
    words.insert(words.end(), part.begin(), part.end());
  }
  for (const double scalar : call.scalars) words.push_back(std::bit_cast<std::int64_t>(scalar));
  return words;
}

unsigned cuda_blocks(const Loop& loop, const CudaCall& call) {
  constexpr std::int64_t kMostBlocks = 1U << 20U;
  const bool reduces = reduces_rows(loop.body);
  const auto outer = call.sizes.first(reduces ? loop.depth - loop.row_depth : loop.depth);
  const std::int64_t width =
      std::reduce(outer.begin(), outer.end(), std::int64_t{1}, std::multiplies()) / call.terms;
  const std::int64_t tasks = count_blocks(call.terms) * width;
  return static_cast<unsigned>(
      std::min(reduces ? tasks : ((tasks - 1) / kCudaThreads) + 1, kMostBlocks));
}

}  // namespace headrace::codegen
