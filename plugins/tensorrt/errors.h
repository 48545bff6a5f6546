// TensorRT's interfaces return only a failure code, so the reason travels beside it.
#pragma once

#include <exception>

namespace dk::trt {

// Tells the program's handler, or else TensorRT's logger, or else stderr.
void report(const std::exception& error) noexcept;

// Returns body(), or reports its exception and returns `failure`.
template <class Result, class Body>
Result guarded(Result failure, Body body) noexcept {
  try {
    return body();
  } catch (const std::exception& error) {
    report(error);
    return failure;
  }
}

}  // namespace dk::trt
