// The schedules of headrace.compat.pipelining, over stages that only this process knows.
#include "bindings.h"

#include "headrace/pipeline/local/runner.h"

namespace headrace::python {
namespace {

using pipeline::StageValue;

// For a thread that does not hold the GIL.
std::function<void()> as_procedure(py::object function) {
  return [shared = share(std::move(function))] {
    const py::gil_scoped_acquire gil;
    borrow(shared)();
  };
}

// `source` is a `headrace.compat.pipelining._batch.LocalStage`.
pipeline::LocalStage to_local_stage(py::handle source) {
  pipeline::LocalStage stage{.index = source.attr("index").cast<int>(),
                             .device = source.attr("device").cast<c10::Device>(),
                             .is_opaque = source.attr("is_opaque").cast<bool>()};
  for (const py::handle each : source.attr("sources")) {
    stage.sources.push_back({.stage = each.attr("stage").cast<int>(),
                             .takes_all = each.attr("takes_all").cast<bool>(),
                             .outputs = each.attr("outputs").cast<std::vector<size_t>>(),
                             .arguments = each.attr("arguments").cast<std::vector<size_t>>()});
  }
  stage.forward = [forward = share(source.attr("forward"))](int microbatch,
                                                            const std::vector<StageValue>& inputs) {
    const py::gil_scoped_acquire gil;
    py::list received;
    for (const StageValue& input : inputs) {
      received.append(py::make_tuple(input.tensors, py::bytes(input.structure)));
    }
    const py::tuple output = borrow(forward)(microbatch, received);
    return StageValue{.tensors = with_undefined(output[0].cast<MaybeTensors>()),
                      .structure = output[1].cast<std::string>(),
                      .arguments = with_undefined(output[2].cast<MaybeTensors>())};
  };
  if (source.attr("dw_builder").is_none()) return stage;
  stage.defer_weights = [builder = share(source.attr("dw_builder"))] {
    const py::gil_scoped_acquire gil;
    return as_procedure(borrow(builder)());
  };
  return stage;
}

// `source` is a `headrace.compat.pipelining._batch.LocalBatch`.
pipeline::LocalBatch to_local_batch(py::handle source) {
  pipeline::LocalBatch batch{.microbatches = source.attr("microbatches").cast<std::optional<int>>(),
                             .given = source.attr("given").cast<std::vector<graph::Tensors>>(),
                             .rows = source.attr("rows").cast<std::vector<int64_t>>(),
                             .averages = source.attr("averages").cast<bool>(),
                             .finish = as_procedure(source.attr("finish")),
                             .weights = source.attr("weights").cast<graph::Tensors>(),
                             .named = to_named(source.attr("named").attr("items")()),
                             .replicated = to_named(source.attr("replicated").attr("items")())};
  for (const py::handle stage : source.attr("stages"))
    batch.stages.push_back(to_local_stage(stage));
  batch.loss = [loss = share(source.attr("loss"))](int microbatch) {
    const py::gil_scoped_acquire gil;
    return borrow(loss)(microbatch).cast<std::optional<at::Tensor>>().value_or(at::Tensor());
  };
  return batch;
}

// Autograd leaves the exception of a backward pass in this thread's state.
void throw_pending_exception() {
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
}

// Stages run on the main thread, so what one fails with may be Ctrl-C's, which must stay as it is.
void throw_with_python_cause(const RankError& error) {
  try {
    throw_pending_exception();
    std::rethrow_if_nested(error);
  } catch (const py::error_already_set& cause) {
    if (!cause.matches(PyExc_Exception)) throw;
    std::throw_with_nested(RankError(error.rank(), error.what()));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): `error` holds its text
  }
}

void run_local_stages(pipeline::LocalRunner& runner, const std::string& name, bool trains,
                      py::handle describe) {
  try {
    const py::gil_scoped_release released;
    runner.run(name, trains, [describe] {
      const py::gil_scoped_acquire gil;
      return to_local_batch(describe());
    });
  } catch (const RankError& error) {
    throw_with_python_cause(error);
    throw;
  } catch (const std::exception&) {
    throw_pending_exception();
    throw;
  }
}

}  // namespace

void bind_local_stages(py::module_& module) {
  py::class_<pipeline::LocalRunner>(module, "LocalRunner", JoinsThreads())
      .def(py::init<Schedule, const Group&, const std::optional<Group>&, double>())
      .def("run", run_local_stages);
}

}  // namespace headrace::python
