#include "tensorrt/errors.h"

#include <atomic>
#include <cstdio>
#include <typeinfo>

#include "core/errors.h"
#include "tensorrt/entry_points.h"

namespace {

std::atomic<nvinfer1::ILoggerFinder*> logger_finder;
std::atomic<DeformkitErrorHandler> error_handler;

// The plugin interfaces are the same in TensorRT 10 and 11, but the logger's virtual functions moved, along with its
// class name. So ask whether the object derives from the class that these headers declare.
bool matches_headers(nvinfer1::ILoggerFinder* finder) {
  void* object = finder;
  return typeid(nvinfer1::ILoggerFinder).__do_catch(&typeid(*finder), &object, 1);
}

}  // namespace

void setLoggerFinder(nvinfer1::ILoggerFinder* finder) {
  logger_finder = finder && matches_headers(finder) ? finder : nullptr;
}

void setDeformkitErrorHandler(DeformkitErrorHandler handler) { error_handler = handler; }

void dk::trt::report(const std::exception& error) noexcept {
  const dk_status status = dynamic_cast<const BadInput*>(&error) ? DK_BAD_INPUT : DK_MACHINE_ERROR;
  if (const DeformkitErrorHandler handler = error_handler; handler && handler(status, error.what())) return;
  char message[1200];
  std::snprintf(message, sizeof message, "deformkit: %s", error.what());
  nvinfer1::ILoggerFinder* finder = logger_finder;
  if (nvinfer1::ILogger* logger = finder ? finder->findLogger() : nullptr)
    logger->log(nvinfer1::ILogger::Severity::kERROR, message);
  else
    std::fprintf(stderr, "%s\n", message);
}
