// The parts of the extension module headrace._C. python/headrace/_C.pyi describes it.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/graph/subject.h"
#include "headrace/pipeline/call.h"
#include "headrace/pipeline/chain.h"

namespace headrace::python {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// For a class that owns threads. As they end, they may need the GIL to drop what they hold.
using JoinsThreads = py::release_gil_before_calling_cpp_dtor;

/// An object that may be dropped by a thread that does not hold the GIL, or after Python has ended.
inline std::shared_ptr<const void> share(py::object object) {
  return {object.release().ptr(), [](PyObject* pointer) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            Py_DECREF(pointer);
          }};
}

/// None for null.
inline py::handle borrow(const std::shared_ptr<const void>& shared) {
  return shared ? static_cast<PyObject*>(const_cast<void*>(shared.get())) : Py_None;
}

using detail::Tensors;
using MaybeTensors = std::vector<std::optional<at::Tensor>>;

/// None stands for an undefined tensor.
inline std::vector<at::Tensor> with_undefined(const MaybeTensors& tensors) {
  std::vector<at::Tensor> all;
  all.reserve(tensors.size());
  for (const auto& tensor : tensors) all.push_back(tensor.value_or(at::Tensor()));
  return all;
}

/// From an iterable of names with their tensors.
inline std::vector<graph::NamedTensor> to_named(py::handle pairs) {
  std::vector<graph::NamedTensor> named;
  for (const py::handle pair : pairs) {
    auto [name, tensor] = pair.cast<std::pair<std::string, at::Tensor>>();
    named.push_back({.name = std::move(name), .tensor = std::move(tensor)});
  }
  return named;
}

/// Where a thread has ended with an asynchronous exception pending, Python 3.11 keeps a flag up,
/// and a thread with a profiler then loops forever. This takes the flag down, by raising one.
void settle_async_exceptions();

/// `source` is a `headrace._chain.Chain`.
detail::Chain to_chain(py::handle source);

/// `source` is a `headrace._call.Call`, and must outlive the result.
pipeline::Call to_call(py::handle source);

/// `source` is a `headrace._call.Invocation`, and must outlive the result.
graph::Subject to_subject(py::handle source);

void bind_checkpoint(py::module_& module);
void bind_clocked(py::module_& module);
void bind_compile(py::module_& module);
void bind_groups(py::module_& module);
void bind_local_stages(py::module_& module);
void bind_schedule(py::module_& module);
void bind_communicator(py::module_& module);
void bind_pipeline(py::module_& module);
void bind_plan(py::module_& module);
void bind_shard(py::module_& module);
void bind_skips(py::module_& module);
void bind_stage_backward(py::module_& module);
void bind_stages(py::module_& module);
void bind_streams(py::module_& module);

}  // namespace headrace::python
