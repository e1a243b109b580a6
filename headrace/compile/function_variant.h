// One capture of a function, compiled into a forward and a backward pass that run under autograd.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "headrace/compile/aliases.h"
#include "headrace/compile/binding.h"
#include "headrace/compile/options.h"
#include "headrace/compile/program.h"
#include "headrace/compile/report.h"

namespace headrace::compile {

// One pass of a compiled function: a program, and the values that go in and come out.

/// The nodes of a capture's backward pass, as the one section of a stage. It receives the values
/// that they read, and its results are the gradients, one per term.
Sections backward_sections(const graph::Capture& capture);

/// Those of its forward pass, which also hand over the values that are `saved`.
Sections forward_sections(const graph::Capture& capture, const std::vector<ValueId>& saved);

/// Of a program that was made from either of those.
inline const Section& only_section(const Program& program) { return program.section(kForward); }

graph::Tensors run_routine(const Program& program, graph::Tensors inputs, const Context& context);

/// All but the inputs and outputs.
PassReport report_steps(const Program& program, const graph::Printer& print);

// NOLINTNEXTLINE(misc-multiple-inheritance): the second base only lends a pointer
class FunctionVariant final : public Variant, public std::enable_shared_from_this<FunctionVariant> {
 public:
  /// `capture` is of `run_without_aliases`. Throws `CaptureError` if its backward pass writes
  /// gradients to a buffer or keeps them.
  FunctionVariant(graph::Capture capture, const Aliases& aliases, const CompileOptions& options);

  /// Runs the forward pass, makes its writes, and returns what the function does.
  graph::Tensors call(const graph::Inputs& given, const Aliases& aliases,
                      const std::vector<graph::Survivor>& survivors, uint64_t seed,
                      const std::shared_ptr<Arena>& arena) const;

  [[nodiscard]] CompileReport report() const;

 private:
  /// The backward pass for when some outputs get no gradient. It needs nothing more to be saved.
  struct Narrowed {
    graph::Capture capture;
    std::optional<Program> program;
  };

  [[nodiscard]] const graph::Source* source_behind(ValueId value) const;
  [[nodiscard]] bool is_cotangent(ValueId value) const;
  [[nodiscard]] bool is_written_by_autograd(const graph::Update& update) const;
  void check_updates() const;
  [[nodiscard]] bool must_copy(const graph::Source& source) const;
  void find_homes();

  [[nodiscard]] graph::Tensors make_outputs(Binding& binding) const;
  void attach(Binding& binding, const graph::Tensors& outputs, uint64_t seed,
              const std::shared_ptr<Arena>& arena) const;
  void write(Binding& binding, const graph::Tensors& outputs) const;

  [[nodiscard]] const Narrowed* narrowed_for(const graph::Tensors& cotangents) const;
  [[nodiscard]] graph::Tensors backward(const graph::Tensors& given, graph::Tensors saved,
                                        const Context& context) const;

  std::vector<std::optional<size_t>> written_;  // as in `Aliases`
  std::vector<Program> programs_;               // forward and backward
  std::vector<ValueId> saved_;                  // in ascending order
  /// By output, the source whose memory it must share because it views what is written there.
  std::vector<std::optional<size_t>> homes_;
  std::vector<bool> is_copied_;  // by output: it views a source that the caller must not be given
  mutable std::mutex mutex_;
  mutable std::map<std::vector<bool>, std::unique_ptr<const Narrowed>> narrowed_;
};

}  // namespace headrace::compile
