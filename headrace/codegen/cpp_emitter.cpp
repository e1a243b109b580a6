// Writes a loop nest around the vector code for each instruction.
#include "headrace/codegen/cpp_emitter.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "headrace/base/text.h"
#include "headrace/codegen/cpp_prelude.h"
#include "headrace/codegen/disk_cache.h"
#include "headrace/codegen/loop.h"
#include "headrace/codegen/source_writer.h"
#include "headrace/codegen/staging.h"

namespace headrace::codegen {

// The table of C++ expressions, one for each opcode.

namespace {

struct Spelling {
  Opcode opcode;
  std::string_view pattern;
  /// Whether the pattern takes and gives a whole f64 or i64, and not one of its two registers.
  bool whole = false;
};

constexpr auto kSpellings = std::to_array<Spelling>({
    {Opcode::load, "load_one(inN)", true},
    {Opcode::scalar, "to_V(splat(scalars[N]))", true},
    {Opcode::cast, "to_V(A)", true},
    {Opcode::neg, "-A"},
    {Opcode::abs, "abs(A)"},
    {Opcode::sqrt, "sqrt(A)"},
    {Opcode::exp, "exp(A)"},
    {Opcode::expm1, "expm1(A)"},
    {Opcode::log, "log(A)"},
    {Opcode::log1p, "log1p(A)"},
    {Opcode::sin, "sin(A)"},
    {Opcode::cos, "cos(A)"},
    {Opcode::tanh, "tanh(A)"},
    {Opcode::erf, "erf(A)"},
    {Opcode::sigmoid, "sigmoid(A)"},
    {Opcode::add, "A + B"},
    {Opcode::sub, "A - B"},
    {Opcode::mul, "A * B"},
    {Opcode::div, "A / B"},
    {Opcode::maximum, "maximum(A, B)"},
    {Opcode::minimum, "minimum(A, B)"},
    {Opcode::less, "A < B"},
    {Opcode::less_equal, "A <= B"},
    {Opcode::equal, "A == B"},
    {Opcode::not_equal, "A != B"},
    {Opcode::logical_not, "~A"},
    {Opcode::logical_and, "A & B"},
    {Opcode::logical_or, "A | B"},
    {Opcode::logical_xor, "A ^ B"},
    {Opcode::row_sum, "Sum"},  // the class that gathers it
    {Opcode::row_max, "Max"},
    {Opcode::select, "A ? B : C"},
});
static_assert(lists_every_opcode(kSpellings));

Type type_of_value(const Loop& loop, int value) {
  return loop.body[static_cast<size_t>(value)].type;
}

/// `half` is ".low", ".high", or empty for the whole value.
std::string spell_value(const Loop& loop, int value, std::string_view half) {
  const bool is_mask = !half.empty() && type_of_value(loop, value) == Type::boolean;
  return is_mask ? concat("convert<i64>(v", value, ")", half) : concat("v", value, half);
}

std::string spell_half(const Loop& loop, const Instruction& instruction, std::string_view half) {
  return spell(kSpellings.at(static_cast<size_t>(instruction.opcode)).pattern, instruction,
               [&](int value) { return spell_value(loop, value, half); });
}

bool is_computed_in_halves(const Loop& loop, const Instruction& instruction) {
  return !kSpellings.at(static_cast<size_t>(instruction.opcode)).whole &&
         std::ranges::any_of(arguments_of(instruction),
                             [&](int value) { return bytes_of(type_of_value(loop, value)) == 8; });
}

}  // namespace

std::string_view cpp_element_type(Type type) {
  constexpr auto kElementTypes = std::to_array<std::string_view>({
      "float",
      "double",
      "bool_bits",
      "int",
      "int64",
      "bf16_bits",
      "f16_bits",
      "signed char",
      "byte",
      "short",
  });
  return kElementTypes.at(static_cast<size_t>(type));
}

std::string cpp_expression(const Loop& loop, const Instruction& instruction) {
  if (is_reduction(instruction.opcode)) {
    return concat(kSpellings.at(static_cast<size_t>(instruction.opcode)).pattern,
                  instruction.type == Type::f64 ? "<f64_half>()" : "<f32>()");
  }
  if (instruction.opcode == Opcode::cast) {
    const Type from = type_of_value(loop, instruction.a);
    if (from == Type::boolean)
      return concat("to_", name_of(instruction.type), "(-v", instruction.a, ")");
    if (widened(from) == instruction.type) return concat("v", instruction.a);
  }
  if (instruction.opcode == Opcode::scalar && instruction.type == Type::f32) {
    return concat("splat((float)scalars[", instruction.a,
                  "])");  // the same, but quicker to compile
  }
  if (!is_computed_in_halves(loop, instruction)) return spell_half(loop, instruction, "");
  const std::string halves =
      concat(spell_half(loop, instruction, ".low"), ", ", spell_half(loop, instruction, ".high"));
  return instruction.type == Type::boolean ? concat("narrow(", halves, ")")
                                           : concat("{", halves, "}");
}

namespace {

/// The loops outside a row are one loop with an index per dimension, so a range can start and end
/// anywhere. A row's tail differs only in its loads and stores, and shares the arithmetic.
///
///   values of the launch
///   for each row, or part of one, in [begin, end):
///     for each pass:
///       values of the row that are now known
///       for each vector:  loads, values of the element, reductions, stores
///     step the index
class NestWriter : SourceWriter {
 public:
  explicit NestWriter(const Loop& loop)
      : loop_(&loop),
        staging_(stage(loop)),
        inner_(loop.depth - 1),
        outer_(loop.depth - loop.row_depth),
        operands_(named_operands(loop)) {}

  std::string function_body() {
    line("if (begin >= end) return;");
    write_values(staging_.launch_values);
    write_kept_type();
    write_first_index();
    open("for (;;) {");
    for (const NamedOperand& operand : operands_) write_row_pointer(operand);
    open("for (;;) {");
    write_row();
    write_next_row();
    close();
    write_carry();
    close();
    return text();
  }

 private:
  void write_kept_type() {
    if (staging_.kept.empty()) return;
    open("struct Kept {");
    for (const int value : staging_.kept) line(type_name(value), " v", value, ";");
    close("};");
  }

  void write_first_index() {
    line("const int64 width = sizes[", inner_, "];");
    std::string row = "width";
    for (int d = outer_; d < inner_; ++d) row += concat(" * sizes[", d, "]");
    line("const int64 row = ", row, ";");
    line("int64 rest = begin / row;");
    if (!reduces_rows(loop_->body)) line("int64 first = begin % row;");
    for (int d = outer_ - 1; d > 0; --d) {
      line("int64 i", d, " = rest % sizes[", d, "];");
      line("rest /= sizes[", d, "];");
    }
    line("int64 i0 = rest;");
  }

  void write_row_pointer(const NamedOperand& operand) {
    line("auto* ", operand.name, " = (", cpp_element_type(operand.type), "*)data[", operand.index,
         "]", offset(operand, 0, outer_), ";");
  }

  void write_next_row() {
    if (reduces_rows(loop_->body)) {
      line("if ((begin += row) >= end) return;");
    } else {
      line("if ((begin += last - first) == end) return;");
      line("first = 0;");
    }
    if (outer_ == 0) return;
    line("if (++i", outer_ - 1, " == sizes[", outer_ - 1, "]) break;");
    for (const NamedOperand& operand : operands_) {
      line(operand.name, " += ", stride(operand, outer_ - 1), ";");
    }
  }

  void write_carry() {
    for (int d = outer_ - 1; d > 0; --d) {
      line("i", d, " = 0;");
      line("if (++i", d - 1, " < sizes[", d - 1, "]) continue;");
    }
  }

  void write_row() {
    if (reduces_rows(loop_->body)) {
      line("const int64 first = 0, last = width;");
    } else {
      line("const int64 last = width - first < end - begin ? width : first + end - begin;");
    }
    for (const Pass& pass : staging_.passes) {
      write_values(pass.row_values);
      write_pass(pass);
    }
    write_values(staging_.last_row_values);
    for (size_t i = 0; i < loop_->outputs.size(); ++i) {
      const Output& output = loop_->outputs[i];
      if (output.access == Access::broadcast) line("store_one(out", i, ", v", output.value, ");");
    }
  }

  void write_pass(const Pass& pass) {
    for (const int value : pass.reductions) line("auto r", value, " = ", expression(value), ";");
    open("{");
    if (!staging_.kept.empty()) line("Kept* kept = (Kept*)data[", operands_.size(), "];");
    for (int d = outer_; d < inner_; ++d) {
      open("for (int64 i", d, " = 0; i", d, " < sizes[", d, "]; ++i", d, ") {");
    }
    write_line(pass);
    for (int d = outer_; d <= inner_; ++d) close();
    for (const int value : pass.reductions) {
      line("const ", type_name(value), " v", value, " = r", value, ".result();");
    }
  }

  void write_line(const Pass& pass) {
    for (const NamedOperand& operand : operands_) {
      if (operand.access == Access::broadcast) continue;
      line("auto* const ", operand.name, "_line = ", operand.name, offset(operand, outer_, inner_),
           ";");
    }
    if (pass.reductions.empty()) {
      open("for (int64 j = first; j < last; j += lanes) {");
      write_vector(pass);
    } else {
      open("for (int64 j = first; j < last;) {");
      line("const int64 stop = last - j < 16 * lanes ? last : j + 16 * lanes;");
      open("for (; j < stop; j += lanes) {");
      write_vector(pass);
      close();
      for (const int value : pass.reductions) line("r", value, ".end_block();");
    }
    close();
  }

  void write_vector(const Pass& pass) {
    for (const int value : pass.loads) line(type_name(value), " v", value, ";");
    write_whole_or_tail(&NestWriter::write_loads, pass);
    for (const int value : pass.recalled) {
      line("const ", type_name(value), " v", value, " = kept->v", value, ";");
    }
    write_values(pass.element_values);
    for (const int value : pass.element_values) {
      if (std::ranges::count(staging_.kept, value) > 0) line("kept->v", value, " = v", value, ";");
    }
    if (!staging_.kept.empty()) line("++kept;");
    write_whole_or_tail(&NestWriter::write_results, pass);
  }

  void write_whole_or_tail(void (NestWriter::*write)(const Pass&, bool tail), const Pass& pass) {
    open("if (LIKELY(j <= last - lanes)) {");
    (this->*write)(pass, false);
    reopen("} else {");
    (this->*write)(pass, true);
    close();
  }

  void write_loads(const Pass& pass, bool tail) {
    for (const int value : pass.loads) {
      const NamedOperand& input = operands_[static_cast<size_t>(instruction(value).a)];
      line("v", value, " = ", transfer(input, "", tail), ";");
    }
  }

  void write_results(const Pass& pass, bool tail) {
    for (const int value : pass.reductions) {
      line("reduce(r", value, ", v", instruction(value).a, tail ? ", last - j);" : ");");
    }
    if (&pass != &staging_.passes.back()) return;
    for (size_t i = 0; i < loop_->outputs.size(); ++i) {
      const Output& output = loop_->outputs[i];
      if (output.access == Access::broadcast) continue;
      const NamedOperand& operand = operands_[loop_->inputs.size() + i];
      std::string value = concat("v", output.value);
      if (output.accumulates)
        value = concat("plus(", transfer(operand, "", tail), ", ", value, ")");
      line(transfer(operand, value, tail), ";");
    }
  }

  /// The call that stores `value`, or that loads if that is empty.
  [[nodiscard]] std::string transfer(const NamedOperand& operand, const std::string& value,
                                     bool tail) const {
    if (operand.access == Access::repeated) return concat("load_one(", operand.name, "_line)");
    const bool is_strided = operand.access == Access::strided;
    const std::string step = is_strided ? stride(operand, inner_) : "";
    return concat(value.empty() ? "load" : "store", is_strided ? "_strided" : "",
                  tail ? "_tail(" : "(", operand.name, "_line + j",
                  is_strided ? concat(" * ", step, ", ", step) : "", value.empty() ? "" : ", ",
                  value, tail ? ", last - j)" : ")");
  }

  void write_values(const std::vector<int>& values) {
    for (const int value : values) {
      line("const ", type_name(value), " v", value, " = ", expression(value), ";");
    }
  }

  [[nodiscard]] std::string stride(const NamedOperand& operand, int d) const {
    return operand.stride(loop_->depth, d);
  }

  [[nodiscard]] std::string offset(const NamedOperand& operand, int from, int to) const {
    return operand.offset(loop_->depth, from, to);
  }

  [[nodiscard]] const Instruction& instruction(int value) const {
    return loop_->body[static_cast<size_t>(value)];
  }

  [[nodiscard]] std::string_view type_name(int value) const {
    return name_of(instruction(value).type);
  }

  [[nodiscard]] std::string expression(int value) const {
    return cpp_expression(*loop_, instruction(value));
  }

  const Loop* loop_;
  Staging staging_;
  int inner_;  // the innermost loop
  int outer_;  // how many loops are outside a row
  std::vector<NamedOperand> operands_;
};

}  // namespace

CppKernel emit_cpp(const Loop& loop) {
  verify(loop);
  const std::string unnamed = concat(
      "(\n    void* const* data, const int64* sizes, const int64* strides, const double* scalars,",
      " int64 begin, int64 end) {\n", NestWriter(loop).function_body(), "}\n");
  const std::string name = "kernel_" + digest(cpp_prelude(unnamed) + unnamed);
  return {.name = name, .definition = concat("EXPORT void ", name, unnamed)};
}

std::string cpp_source_file(std::span<const CppKernel> kernels) {
  std::string code;
  for (const CppKernel& kernel : kernels) code += '\n' + kernel.definition;
  return concat(cpp_prelude(code), code, "\n}  // namespace headrace_kernels\n");
}

}  // namespace headrace::codegen
