// Writes a loop nest for the threads that cuda_tiling.h describes.
#include "headrace/codegen/cuda_emitter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <set>

#include "headrace/base/text.h"
#include "headrace/codegen/disk_cache.h"
#include "headrace/codegen/loop.h"
#include "headrace/codegen/source_writer.h"
#include "headrace/codegen/staging.h"

namespace headrace::codegen {

// The table of CUDA expressions, one for each opcode.

namespace {

struct CudaSpelling {
  Opcode opcode;
  std::string_view pattern;
};

constexpr auto kCudaSpellings = std::to_array<CudaSpelling>({
    {Opcode::load, "load_one(inN)"},
    {Opcode::scalar, "to_V(__longlong_as_double(a.scalars[N]))"},
    {Opcode::cast, "to_V(A)"},
    {Opcode::neg, "negated(A)"},
    {Opcode::abs, "magnitude(A)"},
    {Opcode::sqrt, "root(A)"},
    {Opcode::exp, "exponential<is_half>(A)"},
    {Opcode::expm1, "expm1(A)"},
    {Opcode::log, "log(A)"},
    {Opcode::log1p, "log1p(A)"},
    {Opcode::sin, "sine(A)"},
    {Opcode::cos, "cosine(A)"},
    {Opcode::tanh, "tanh(A)"},
    {Opcode::erf, "erf(A)"},
    {Opcode::sigmoid, "sigmoid<is_half>(A)"},
    {Opcode::add, "wrapping(A) + wrapping(B)"},
    {Opcode::sub, "wrapping(A) - wrapping(B)"},
    {Opcode::mul, "wrapping(A) * wrapping(B)"},
    {Opcode::div, "quotient(A, B)"},
    {Opcode::maximum, "maximum(A, B)"},
    {Opcode::minimum, "minimum(A, B)"},
    {Opcode::less, "A < B"},
    {Opcode::less_equal, "A <= B"},
    {Opcode::equal, "A == B"},
    {Opcode::not_equal, "A != B"},
    {Opcode::logical_not, "inverted(A)"},
    {Opcode::logical_and, "A & B"},
    {Opcode::logical_or, "A | B"},
    {Opcode::logical_xor, "A ^ B"},
    {Opcode::row_sum, "sum_of<V>()"},
    {Opcode::row_max, "max_of<V>()"},
    {Opcode::select, "A ? B : C"},
});
static_assert(lists_every_opcode(kCudaSpellings));

}  // namespace

std::string_view cuda_element_type(Type type) {
  constexpr auto kElementTypes = std::to_array<std::string_view>({
      "float",
      "double",
      "bool",
      "int",
      "int64",
      "bf16_bits",
      "f16_bits",
      "signed char",
      "unsigned char",
      "short",
  });
  return kElementTypes.at(static_cast<size_t>(type));
}

std::string cuda_expression(const Instruction& instruction) {
  if (instruction.opcode == Opcode::scalar && instruction.type == Type::f32)
    return concat("__uint_as_float((unsigned)a.scalars[", instruction.a, "])");
  return spell(kCudaSpellings.at(static_cast<size_t>(instruction.opcode)).pattern, instruction,
               [](int value) { return concat("v", value); });
}

namespace {

// Between passes, a streamed row's first round is held in registers and the next in shared memory.
constexpr std::string_view kIsStashed = "j - vectors * lanes < (Index)a.stashed_vectors";
constexpr std::string_view kInStash = " + (j - vectors * lanes) * width, width);";

// The kernel's parameter, which `cuda_arguments` fills.
std::string arguments_type(const Loop& loop, const std::string& name) {
  const size_t operands = loop.inputs.size() + loop.outputs.size();
  const auto scalars = std::ranges::count(loop.body, Opcode::scalar, &Instruction::opcode);
  return concat("struct ", name, " {\n  int64 data[", operands, "], part_strides[", operands,
                "], strides[", operands * loop.depth, "];\n  Divisor sizes[", loop.depth,
                "], tiles;\n  int64 line, tasks, terms, terms_per_part, row_vectors, ",
                "stashed_vectors", scalars > 0 ? concat(", scalars[", scalars, "]") : "",
                ";\n};\n");
}

// Whether it has floating-point inputs that vary along a row, and all are in half precision.
bool reads_only_halves(const Loop& loop) {
  std::int64_t widest = 0;
  for (const Operand& input : loop.inputs) {
    if (input.access != Access::broadcast && is_floating(input.type))
      widest = std::max(widest, bytes_of(input.type));
  }
  return widest == 2;
}

// As `divide` in the prelude takes it: n / d is (the high half of n * multiplier, + n) >> shift.
void add_divisor(std::vector<std::int64_t>& words, std::int64_t size, unsigned bits) {
  __extension__ using Wide = unsigned __int128;
  const auto divisor = static_cast<std::uint64_t>(size);
  const unsigned shift = std::bit_width(divisor - 1);
  const Wide multiplier = (((Wide{1} << shift) - divisor) << bits) / divisor + 1;
  words.insert(words.end(), {size, static_cast<std::int64_t>(multiplier), shift});
}

/// All threads run all of it, so that they meet at each shuffle and barrier. One with nothing to do
/// has a `count` of 0 elements.
///
///   for each of the part's terms, if it sums columns:
///     the task's pointers, and its vectors unless the row is streamed
///     for each pass:
///       values of the row that are now known
///       for each round of a streamed row:  its vectors
///         for each vector:  values of each element, reductions, column sums, stores
///       reductions across the row's lanes
///   column sums across the groups, and their stores
class GridWriter : SourceWriter {
 public:
  GridWriter(const Loop& loop, const CudaTiling& tiling)
      : loop_(loop),
        tiling_(tiling),
        staging_(stage(loop, /*keeps_costly=*/!tiling.streams)),
        reduces_(reduces_rows(loop.body)),
        outer_(loop.depth - (reduces_ ? loop.row_depth : 0)),
        operands_(named_operands(loop)) {}

  std::string function_body() {
    line("typedef ", tiling_.has_long_indices ? "uint64" : "unsigned", " Index;");
    line("constexpr int width = ", tiling_.width, ", lanes = ", tiling_.lanes,
         ", groups = ", tiling_.groups, ", vectors = ", tiling_.vectors, ";");
    line("constexpr bool is_half = ", reads_only_halves(loop_), ";");
    line("const Index lane = threadIdx.x % lanes, group = threadIdx.x / lanes;");
    write_values(staging_.launch_values);
    write_stashes();
    if (sums_columns(loop_)) {
      write_part();
    } else {
      line("const Index task = (Index)blockIdx.x * ",
           reduces_ ? "groups + group;" : "lanes + lane;");
      line("const bool is_live = task < (Index)a.tasks;");
      write_task();
    }
    return text();
  }

 private:
  void write_stashes() {
    std::int64_t bytes = 0;
    for (const int input : tiling_.stashed) {
      const Type type = loop_.inputs[input].type;
      line("auto* const stash", input, " = (", cuda_element_type(type),
           "*)(dynamic_shared() + (unsigned)a.stashed_vectors * ", bytes, ");");
      bytes += tiling_.width * bytes_of(type);
    }
  }

  void write_part() {
    line("const Index part = divide((Index)blockIdx.x, a.tiles);");
    line("const Index tile = blockIdx.x - part * (Index)a.tiles.size;");
    line("const Index column = ", reduces_ ? "tile;" : "tile * lanes + lane;");
    line("const Index start = part * (Index)a.terms_per_part;");
    line("const Index end = least(start + (Index)a.terms_per_part, (Index)a.terms);");
    const std::vector<size_t> sums = sums_in_registers();
    for (const size_t i : sums) line(name_of(output(i).type), " sums", i, "[vectors][width] = {};");
    line("NO_UNROLL");
    open("for (Index first = start; first < end; first += groups) {");
    line("const Index task = (first + group) * (Index)a.tasks + column;");
    line("const bool is_live = first + group < end && column < (Index)a.tasks;");
    write_task();
    if (reduces_ && tiling_.lanes > 32) line("__syncthreads();");  // before `shares` are reused
    close();
    if (sums.empty()) return;
    line("const Index task = column;");
    line("const bool is_live = group == 0 && column < (Index)a.tasks;");
    write_pointers();
    open_vectors();
    for (const size_t i : sums) {
      line("add_across_groups<lanes, groups>(sums", i, "[k]);");
      line(vector_type(output(i)), " y", i, "{};");
      line("UNROLL for (int e = 0; e < width; ++e) y", i, ".set(e, sums", i, "[k][e]);");
      line("y", i, ".store(", place(output(i)), ", count);");
    }
    close();
  }

  [[nodiscard]] std::vector<size_t> sums_in_registers() const {
    std::vector<size_t> sums;
    for (size_t i = 0; i < loop_.outputs.size() && !tiling_.streams; ++i) {
      if (loop_.outputs[i].accumulates) sums.push_back(i);
    }
    return sums;
  }

  void write_task() {
    write_pointers();
    if (!tiling_.streams) write_loads(staging_.passes);
    for (const int value : staging_.kept)
      line(name_of(loop_.body[value].type), " kept", value, "[vectors][width];");
    for (const int input : tiling_.stashed)
      line(vector_type(operands_[input]), " held", input, "[vectors]{};");
    for (const Pass& pass : staging_.passes) {
      write_values(pass.row_values);
      write_pass(pass);
    }
    write_values(staging_.last_row_values);
    for (size_t i = 0; i < loop_.outputs.size(); ++i) {
      if (loop_.outputs[i].access != Access::broadcast) continue;
      line("if (is_live && ", reduces_ ? "lane" : concat('i', outer_ - 1), " == 0) store_one(out",
           i, ", v", loop_.outputs[i].value, ");");
    }
  }

  // Of the task's first element, or of the first task's.
  void write_pointers() {
    write_indices("is_live ? task : 0", 0, outer_);
    for (const NamedOperand& operand : operands_) {
      const std::string data = concat("a.data[", operand.index, "]");
      if (operand.is_iota) {
        line("const Index ", operand.name, " = (Index)(", data, " / ", bytes_of(operand.type), ")",
             offset(operand, 0, outer_), ";");
        continue;
      }
      const std::string part =
          operand.accumulates ? concat(" + part * (Index)a.part_strides[", operand.index, "]") : "";
      line("auto* const ", operand.name, " = (", cuda_element_type(operand.type), "*)", data,
           " + (0", part, offset(operand, 0, outer_), ");");
    }
  }

  // The innermost loop's index counts elements, and `number` vectors.
  void write_indices(std::string_view number, int from, int to) {
    if (from == to) return;
    line("Index i", from, " = ", number, ";");
    for (int d = to - 1; d > from; --d) {
      line("Index i", d, " = split_off(i", from, ", a.sizes[", d, "]);");
    }
    if (to == loop_.depth) line("i", to - 1, " *= width;");
  }

  void open_vectors() {
    open("UNROLL for (int k = 0; k < vectors; ++k) {");
    if (reduces_) line("const Index j = ", tiling_.streams ? "base + " : "", "k * lanes + lane;");
    write_indices("j", outer_, loop_.depth);
    line("const int count = is_live", reduces_ ? " && j < (Index)a.row_vectors ? " : " ? ",
         tiling_.has_tail
             ? concat("(int)least((Index)a.line - i", loop_.depth - 1, ", (Index)width)")
             : "width",
         " : 0;");
  }

  // All come before any use, so that they wait for the memory together.
  void write_loads(std::span<const Pass> passes) {
    std::set<int> inputs;
    for (const Pass& pass : passes) {
      for (const int value : pass.loads) inputs.insert(loop_.body[value].a);
    }
    std::erase_if(inputs, [&](int input) { return operands_[input].is_iota; });
    for (const int input : inputs) line(vector_type(operands_[input]), " x", input, "[vectors]{};");
    open_vectors();
    for (const int input : inputs) {
      const NamedOperand& operand = operands_[input];
      if (in_stash_.contains(input)) {
        line("if (base == 0) x", input, "[k] = held", input, "[k];");
        line("else if (count > 0 && ", kIsStashed, ") x", input, "[k].load(stash", input, kInStash);
      }
      line(in_stash_.contains(input) ? "else x" : "x", input, "[k].load(", place(operand),
           ", count);");
    }
    close();
  }

  void write_pass(const Pass& pass) {
    for (const int value : pass.reductions) line("auto r", value, " = ", expression(value), ";");
    if (tiling_.streams) {
      line("NO_UNROLL");
      open("for (Index base = 0; base < (Index)a.row_vectors; base += vectors * lanes) {");
      write_loads({&pass, 1});
    }
    open_vectors();
    line("if (count == 0) continue;");
    write_vector(pass);
    close();
    if (tiling_.streams) close();
    write_reductions(pass);
  }

  void write_vector(const Pass& pass) {
    for (const int value : pass.loads) {
      const int input = loop_.body[value].a;
      if (std::ranges::count(tiling_.stashed, input) == 0 || !in_stash_.insert(input).second)
        continue;
      line("if (base == 0) held", input, "[k] = x", input, "[k];");
      line("else if (", kIsStashed, ") x", input, "[k].store(stash", input, kInStash);
    }
    std::vector<size_t> outputs;
    for (size_t i = 0; i < loop_.outputs.size() && &pass == &staging_.passes.back(); ++i) {
      if (loop_.outputs[i].access != Access::broadcast) outputs.push_back(i);
    }
    const std::vector<size_t> sums = sums_in_registers();
    const auto is_stored = [&](size_t i) { return std::ranges::count(sums, i) == 0; };
    for (const size_t i : outputs) {
      if (!is_stored(i)) continue;
      line(vector_type(output(i)), " y", i, "{};");
      if (output(i).accumulates)
        line("if (first > start) y", i, ".load(", place(output(i)), ", count);");
    }
    open("UNROLL for (int e = 0; e < width; ++e) {");
    write_element(pass);
    for (const size_t i : outputs) {
      const std::string value = concat('v', loop_.outputs[i].value);
      if (!is_stored(i)) {
        line("sums", i, "[k][e] += ", value, ";");
      } else {
        line("y", i, ".set(e, ", output(i).accumulates ? concat('y', i, ".get(e) + ") : "", value,
             ");");
      }
    }
    close();
    for (const size_t i : outputs) {
      if (is_stored(i)) line("y", i, ".store(", place(output(i)), ", count);");
    }
  }

  void write_element(const Pass& pass) {
    for (const int value : pass.loads) {
      const NamedOperand& input = operands_[loop_.body[value].a];
      const std::string element =
          input.is_iota ? concat(input.name, offset(input, outer_, loop_.depth), " + e * ",
                                 input.access == Access::contiguous ? "1" : step(input))
                        : concat('x', input.index, "[k].get(",
                                 input.access == Access::repeated ? "0)" : "e)");
      line("const ", name_of(input.type), " v", value, " = ", element, ";");
    }
    for (const int value : pass.recalled) line("const auto v", value, " = kept", value, "[k][e];");
    write_values(pass.element_values);
    for (const int value : pass.element_values) {
      if (std::ranges::count(staging_.kept, value) > 0)
        line("kept", value, "[k][e] = v", value, ";");
    }
    for (const int value : pass.reductions) {
      line(tiling_.has_tail ? "if (e < count) r" : "r", value, ".add(v", loop_.body[value].a, ");");
    }
  }

  // One barrier serves all of a pass's.
  void write_reductions(const Pass& pass) {
    const bool spans_warps = tiling_.lanes > 32;
    for (const int value : pass.reductions) {
      line("across_warp<", std::min(tiling_.lanes, 32), ">(r", value, ");");
      if (!spans_warps) continue;
      line("__shared__ ", name_of(loop_.body[value].type), " shares", value,
           "[lanes * groups / 32];");
      line("if (lane % 32 == 0) shares", value, "[threadIdx.x / 32] = r", value, ".value;");
    }
    if (spans_warps && !pass.reductions.empty()) line("__syncthreads();");
    for (const int value : pass.reductions) {
      if (spans_warps) {
        line("r", value, ".value = shares", value, "[group * (lanes / 32) + lane % (lanes / 32)];");
        line("across_warp<lanes / 32>(r", value, ");");
      }
      line("const auto v", value, " = r", value, ".value;");
    }
  }

  void write_values(const std::vector<int>& values) {
    for (const int value : values) {
      line("const ", name_of(loop_.body[value].type), " v", value, " = ", expression(value), ";");
    }
  }

  [[nodiscard]] std::string expression(int value) const {
    Instruction instruction = loop_.body[value];
    if (instruction.opcode == Opcode::load && loop_.inputs[instruction.a].is_iota)
      return operands_[instruction.a].name;
    if (instruction.opcode == Opcode::scalar) {  // each instruction has an argument of its own
      instruction.a = static_cast<int>(std::ranges::count(std::span(loop_.body).first(value),
                                                          Opcode::scalar, &Instruction::opcode));
    }
    return cuda_expression(instruction);
  }

  [[nodiscard]] const NamedOperand& output(size_t index) const {
    return operands_[loop_.inputs.size() + index];
  }

  static std::string vector_type(const NamedOperand& operand) {
    return concat("Vector<", cuda_element_type(operand.type),
                  operand.access == Access::repeated ? ", 1>" : ", width>");
  }

  // The first arguments of a vector's `load` and `store`.
  [[nodiscard]] std::string place(const NamedOperand& operand) const {
    return concat(operand.name, " + (0", offset(operand, outer_, loop_.depth), ")",
                  operand.access == Access::strided ? ", " + step(operand) : "");
  }

  [[nodiscard]] std::string step(const NamedOperand& operand) const {
    return "(Index)a." + operand.stride(loop_.depth, loop_.depth - 1);
  }

  [[nodiscard]] std::string offset(const NamedOperand& operand, int from, int to) const {
    std::string terms;
    for (int d = from; d < to; ++d) {
      if (d + 1 < loop_.depth || operand.access == Access::strided) {
        terms += concat(" + i", d, " * (Index)a.", operand.stride(loop_.depth, d));
      } else if (operand.access == Access::contiguous) {
        terms += concat(" + i", d);
      }
    }
    return terms;
  }

  const Loop& loop_;
  const CudaTiling& tiling_;
  Staging staging_;
  bool reduces_;
  int outer_;  // how many loops are outside a task
  std::vector<NamedOperand> operands_;
  std::set<int> in_stash_;  // the inputs that a pass has put there so far
};

}  // namespace

CudaKernel emit_cuda(const Loop& loop, const CudaTiling& tiling) {
  verify(loop);
  const std::string body = GridWriter(loop, tiling).function_body();
  const std::string name = "cuda_kernel_" + digest(concat(cuda_intrinsics(), cuda_prelude(),
                                                          arguments_type(loop, ""), body));
  return {.name = name,
          .definition = concat(arguments_type(loop, name + "_arguments"),
                               "extern \"C\" __global__ void __launch_bounds__(",
                               tiling.lanes * tiling.groups, ")\n", name, "(const ", name,
                               "_arguments a) {\n", body, "}\n")};
}

std::string cuda_source_file(std::span<const CudaKernel> kernels, std::string_view intrinsics) {
  std::string code = concat(intrinsics, cuda_prelude());
  for (const CudaKernel& kernel : kernels) code += '\n' + kernel.definition;
  return code;
}

std::vector<std::int64_t> cuda_arguments(const Loop& loop, const CudaShape& shape,
                                         const CudaTiling& tiling, const CudaTasks& tasks,
                                         std::span<const double> scalars) {
  std::vector<std::int64_t> words;
  for (const NamedOperand& operand : named_operands(loop))
    words.push_back(shape.offsets[operand.index] * bytes_of(operand.type));
  words.insert(words.end(), shape.part_strides.begin(), shape.part_strides.end());
  words.insert(words.end(), shape.strides.begin(), shape.strides.end());
  const unsigned bits = tiling.has_long_indices ? 64 : 32;
  for (const std::int64_t size : tasks.sizes) add_divisor(words, size, bits);
  add_divisor(words, tasks.tiles, bits);
  words.insert(words.end(), {shape.sizes.back(), tasks.per_term, shape.terms, tasks.terms_per_part,
                             tasks.row_vectors, tasks.stashed_vectors});
  for (const Instruction& instruction : loop.body) {
    if (instruction.opcode != Opcode::scalar) continue;
    const double scalar = scalars[instruction.a];
    words.push_back(instruction.type == Type::f32
                        ? std::bit_cast<std::uint32_t>(static_cast<float>(scalar))
                        : std::bit_cast<std::int64_t>(scalar));
  }
  return words;
}

}  // namespace headrace::codegen
