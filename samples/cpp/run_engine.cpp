// Loads an engine that has deformkit's plugins, and runs it once on zeros, at the opt shapes of its first profile.
//
//   run_engine model.engine /path/to/libdeformkit_trt.so
//   run_engine model.engine --allow-host-code    for an engine that you trust, built with --embed-plugins
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <fstream>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

using namespace nvinfer1;

struct Logger : ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::cerr << message << '\n';
  }
};

void require(bool condition, const std::string& failure) {
  if (!condition) throw std::runtime_error(failure);
}

size_t element_size(DataType type) {
  switch (type) {
    case DataType::kINT64: return 8;
    case DataType::kFLOAT:
    case DataType::kINT32: return 4;
    case DataType::kHALF:
    case DataType::kBF16: return 2;
    default: return 1;
  }
}

int main(int argc, char** argv) try {
  require(argc == 3, "Usage: run_engine ENGINE (PLUGIN_LIBRARY | --allow-host-code)");
  const std::string path = argv[1], plugins = argv[2];
  std::ifstream file(path, std::ios::binary);
  require(file.good(), "Can't read " + path);
  const std::vector<char> plan(std::istreambuf_iterator<char>(file), {});

  require(cudaSetDevice(0) == cudaSuccess, "There is no usable GPU");
  Logger logger;
  const std::unique_ptr<IRuntime> runtime(createInferRuntime(logger));
  require(runtime != nullptr, "TensorRT did not start");
  if (plugins == "--allow-host-code") {
    runtime->setEngineHostCodeAllowed(true);
  } else {
    require(runtime->getPluginRegistry().loadLibrary(plugins.c_str()), "Can't load " + plugins);
    runtime->setTempfileControlFlags(0);  // or TensorRT would run any library that the engine holds
  }
  const std::unique_ptr<ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
  require(engine != nullptr, "Can't load " + path);
  const std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
  require(context != nullptr, "Can't create an execution context");

  for (int i = 0; i < engine->getNbIOTensors(); ++i) {
    const char* name = engine->getIOTensorName(i);
    if (engine->getTensorIOMode(name) == TensorIOMode::kINPUT)
      require(context->setInputShape(name, engine->getProfileShape(name, 0, OptProfileSelector::kOPT)), "Bad shape");
  }
  cudaStream_t stream;
  require(cudaStreamCreate(&stream) == cudaSuccess, "Can't create a stream");
  std::vector<std::unique_ptr<void, decltype(&cudaFree)>> buffers;
  for (int i = 0; i < engine->getNbIOTensors(); ++i) {
    const char* name = engine->getIOTensorName(i);
    const Dims shape = context->getTensorShape(name);
    size_t bytes = element_size(engine->getTensorDataType(name));
    std::cout << name;
    for (int axis = 0; axis < shape.nbDims; ++axis) {
      require(shape.d[axis] >= 0, "A shape that depends on the data needs an IOutputAllocator");
      std::cout << (axis ? "x" : ": ") << shape.d[axis];
      bytes *= shape.d[axis];
    }
    std::cout << '\n';
    void* buffer;
    require(cudaMalloc(&buffer, bytes + 1) == cudaSuccess, "Out of GPU memory");  // an empty tensor needs an address
    buffers.emplace_back(buffer, cudaFree);
    cudaMemsetAsync(buffer, 0, bytes, stream);  // copy your inputs in here
    require(context->setTensorAddress(name, buffer), "Bad address");
  }
  require(context->enqueueV3(stream) && cudaStreamSynchronize(stream) == cudaSuccess, "The engine failed");
  cudaStreamDestroy(stream);
  std::cout << "The engine ran\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
