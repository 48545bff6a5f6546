// All that libdeformkit_trt.so exports.
#pragma once

#include <NvInferRuntime.h>

#include "core/deformkit.h"

extern "C" {

// IPluginRegistry::loadLibrary calls these two.
DK_API nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count);
DK_API void setLoggerFinder(nvinfer1::ILoggerFinder* finder);

// The handler hears of each error first, on the thread where it arose. If it returns true, the error is not logged.
using DeformkitErrorHandler = bool (*)(dk_status status, const char* message);
DK_API void setDeformkitErrorHandler(DeformkitErrorHandler handler);
}
