// Writes a loop nest around the vector code for each instruction.
#include "headrace/codegen/cpp_emitter.h"

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "headrace/base/text.h"
#include "headrace/codegen/cpp_instructions.h"
#include "headrace/codegen/cpp_prelude.h"
#include "headrace/codegen/digest.h"
#include "headrace/codegen/opcodes.h"

namespace headrace::codegen {
namespace {

/// How often a value changes, and so how deep in the nest it is computed.
enum class Scope : std::uint8_t { launch, row, element };

std::vector<Scope> scopes_of(const Loop& loop) {
  std::vector<Scope> scopes;
  for (const Instruction& instruction : loop.body) {
    Scope scope = Scope::launch;
    if (instruction.opcode == Opcode::load) {
      const Access access = loop.inputs[static_cast<size_t>(instruction.a)].access;
      scope = access == Access::broadcast ? Scope::row : Scope::element;
    }
    for (const int argument : arguments_of(instruction)) {
      scope = std::max(scope, scopes[static_cast<size_t>(argument)]);
    }
    scopes.push_back(scope);
  }
  return scopes;
}

/// The outer loops are one loop over rows with an index per dimension, so a range can start and
/// end anywhere. A row's tail differs only in its loads and stores, and shares the arithmetic.
///
///   values of the launch
///   for each row, or part of one, in [begin, end):
///     pointers, values of the row
///     for each vector:  loads, values of the element, stores
///     step the index
class NestWriter {
 public:
  explicit NestWriter(const Loop& loop)
      : loop_(&loop), scopes_(scopes_of(loop)), inner_(loop.depth - 1) {}

  std::string function_body() {
    line("if (begin >= end) return;");
    write_values(Scope::launch);
    write_first_index();
    open("for (;;) {");
    write_row();
    write_next_index();
    close();
    return text_;
  }

 private:
  void write_first_index() {
    line("i64 rest = begin;");
    for (int d = inner_; d > 0; --d) {
      line("i64 i", d, " = rest % sizes[", d, "];");
      line("rest /= sizes[", d, "];");
    }
    line("i64 i0 = rest;");
  }

  void write_next_index() {
    line("if ((begin += count) == end) return;");
    line("i", inner_, " = 0;");
    for (int d = inner_ - 1; d > 0; --d) {
      line("if (++i", d, " < sizes[", d, "]) continue;");
      line("i", d, " = 0;");
    }
    if (inner_ > 0) line("++i0;");
  }

  void write_row() {
    line("const i64 in_row = sizes[", inner_, "] - i", inner_, ";");
    line("const i64 count = in_row < end - begin ? in_row : end - begin;");
    for (size_t i = 0; i < loop_->inputs.size(); ++i) write_input_pointer(i);
    for (size_t i = 0; i < loop_->outputs.size(); ++i) {
      const Type type = loop_->body[static_cast<size_t>(loop_->outputs[i])].type;
      line("auto* const out", i, " = (", cpp_element_type(type), "*)data[",
           loop_->inputs.size() + i, "] + begin;");
    }
    write_values(Scope::row);
    open("for (i64 j = 0; j < count; j += lanes) {");
    write_vector();
    close();
  }

  void write_input_pointer(size_t input) {
    const Operand& operand = loop_->inputs[input];
    const size_t first = input * static_cast<size_t>(loop_->depth);
    const auto stride = [&](int d) {
      return concat("strides[", first + static_cast<size_t>(d), "]");
    };
    std::string offset;
    for (int d = 0; d < inner_; ++d) offset += concat(" + i", d, " * ", stride(d));
    if (operand.access != Access::broadcast) offset += concat(" + i", inner_);
    if (operand.access == Access::strided) {
      line("const i64 step", input, " = ", stride(inner_), ";");
      offset += concat(" * step", input);
    }
    line("auto* const in", input, " = (const ", cpp_element_type(operand.type), "*)data[", input,
         "]", offset, ";");
  }

  void write_vector() {
    for (size_t i = 0; i < loop_->body.size(); ++i) {
      if (is_vector_load(i)) line(name_of(loop_->body[i].type), " v", i, ";");
    }
    write_whole_or_tail(&NestWriter::write_loads);
    write_values(Scope::element);
    write_whole_or_tail(&NestWriter::write_stores);
  }

  void write_whole_or_tail(void (NestWriter::*write)(bool tail)) {
    open("if (LIKELY(j <= count - lanes)) {");
    (this->*write)(false);
    --indent_;
    open("} else {");
    (this->*write)(true);
    close();
  }

  void write_loads(bool tail) {
    for (size_t i = 0; i < loop_->body.size(); ++i) {
      if (!is_vector_load(i)) continue;
      const int input = loop_->body[i].a;
      if (loop_->inputs[static_cast<size_t>(input)].access == Access::strided) {
        line("v", i, tail ? " = gather_tail(in" : " = gather(in", input, " + j * step", input,
             ", step", input, tail ? ", count - j);" : ");");
      } else {
        line("v", i, tail ? " = load_tail(in" : " = load(in", input, " + j",
             tail ? ", count - j);" : ");");
      }
    }
  }

  void write_stores(bool tail) {
    for (size_t i = 0; i < loop_->outputs.size(); ++i) {
      line(tail ? "store_tail(out" : "store(out", i, " + j, v", loop_->outputs[i],
           tail ? ", count - j);" : ");");
    }
  }

  void write_values(Scope scope) {
    for (size_t i = 0; i < loop_->body.size(); ++i) {
      if (scopes_[i] != scope || is_vector_load(i)) continue;
      const Instruction& instruction = loop_->body[i];
      line("const ", name_of(instruction.type), " v", i, " = ", cpp_expression(*loop_, instruction),
           ";");
    }
  }

  [[nodiscard]] bool is_vector_load(size_t position) const {
    return loop_->body[position].opcode == Opcode::load && scopes_[position] == Scope::element;
  }

  template <class... Parts>
  void line(const Parts&... parts) {
    text_.append(2 * indent_, ' ').append(concat(parts..., '\n'));
  }

  void open(std::string_view head) {
    line(head);
    ++indent_;
  }

  void close() {
    --indent_;
    line("}");
  }

  const Loop* loop_;
  std::vector<Scope> scopes_;
  int inner_;
  std::string text_;
  size_t indent_ = 1;
};

}  // namespace

CppKernel emit_cpp(const Loop& loop) {
  verify(loop);
  const std::string unnamed = concat(
      "(\n    void* const* data, const i64* sizes, const i64* strides, const double* scalars,",
      " i64 begin, i64 end) {\n", NestWriter(loop).function_body(), "}\n");
  const std::string name = "kernel_" + digest(cpp_prelude(unnamed) + unnamed);
  return {.name = name, .definition = concat("EXPORT void ", name, unnamed)};
}

std::string cpp_source_file(std::span<const CppKernel> kernels) {
  std::string code;
  for (const CppKernel& kernel : kernels) code += '\n' + kernel.definition;
  return concat(cpp_prelude(code), code, "\n}  // namespace headrace_kernels\n");
}

}  // namespace headrace::codegen
