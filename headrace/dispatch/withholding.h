// Sets a tensor's data aside, so that whatever reads or writes it gets an error that says why.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>

namespace headrace::dispatch {

/// Does nothing to a tensor that has no dense data. Others over the same memory keep it.
void withhold(const at::Tensor& tensor, const std::string& error);

/// For good, from all tensors over that memory. A NumPy array cannot raise, and so reads NaN.
void withdraw(c10::StorageImpl& storage, const std::string& error);

/// The same, from all but these plain tensors, which share one storage.
void withdraw_from_aliases(std::span<const at::Tensor> tensors, const std::string& error);

bool is_withheld(const at::Tensor& tensor);

/// Undoes `withhold`, if that has been done.
void give_back(const at::Tensor& tensor);

}  // namespace headrace::dispatch
