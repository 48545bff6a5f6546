// Drives libdeformkit_trt.so through IPluginV3 on the GPU, as TensorRT would, in a process with no Python in it.
//
//   plugin_host LIBRARY < JOBS
//
// A job is an operator, its fields, and calls of which the first has the largest shapes. Each call runs in each layout
// and tactic, directly and from a CUDA graph, and each output is appended, row-major, to the output's file.
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

using namespace nvinfer1;

#define EXPECT(condition) \
  if (!(condition)) throw std::runtime_error("line " + std::to_string(__LINE__) + ": " #condition)
#define SUCCEED(call) EXPECT((call) == 0)

template <class Value = int>
Value read() {
  Value value;
  if constexpr (std::is_same_v<Value, std::string>)
    std::cin >> std::quoted(value);
  else
    std::cin >> value;
  EXPECT(std::cin);
  return value;
}

std::vector<char> read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  EXPECT(file);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Holds copies, as an engine does.
struct StoredField {
  std::string name;
  PluginFieldType type;
  std::vector<char> data;
};

constexpr int kFieldElementSize = 4;

const std::map<std::string, DataType> kTypes = {{"float32", DataType::kFLOAT}, {"float16", DataType::kHALF},
                                                {"bfloat16", DataType::kBF16}, {"int32", DataType::kINT32},
                                                {"int64", DataType::kINT64},   {"bool", DataType::kBOOL}};

struct Tensor {
  PluginTensorDesc desc{};
  int element_size;
  std::string path;

  int64_t count() const {
    int64_t product = 1;
    for (int64_t extent : std::span(desc.dims.d, desc.dims.nbDims)) product *= extent;
    return product;
  }
  int64_t pixel() const { return desc.format == TensorFormat::kHWC8 ? (desc.dims.d[1] + 7) / 8 * 8 : desc.dims.d[1]; }
  bool is_linear() const { return desc.format == TensorFormat::kLINEAR; }
  size_t stored_bytes() const { return (is_linear() ? count() : count() / desc.dims.d[1] * pixel()) * element_size; }

  // Where the format keeps the element with this row-major index.
  size_t stored_at(int64_t index) const {
    if (is_linear()) return index * element_size;
    const int64_t channels = desc.dims.d[1], plane = desc.dims.d[2] * desc.dims.d[3];
    return ((index / plane / channels * plane + index % plane) * pixel() + index / plane % channels) * element_size;
  }
};

using Call = std::vector<Tensor>;  // the inputs, and then the output

Call read_call() {
  Call call(read());
  for (Tensor& tensor : call) {
    tensor.desc.type = kTypes.at(read<std::string>());
    tensor.element_size = read();
    tensor.desc.dims.nbDims = read();
    for (int64_t& extent : std::span(tensor.desc.dims.d, tensor.desc.dims.nbDims)) extent = read();
    tensor.path = read<std::string>();
  }
  return call;
}

std::unique_ptr<IPluginV3> create(IPluginCreatorV3One& creator, const std::vector<StoredField>& stored,
                                  TensorRTPhase phase) {
  std::vector<PluginField> fields;
  for (const auto& [name, type, data] : stored)
    fields.emplace_back(name.c_str(), data.data(), type, int32_t(data.size() / kFieldElementSize));
  const PluginFieldCollection collection{int32_t(fields.size()), fields.data()};
  std::unique_ptr<IPluginV3> plugin(creator.createPlugin("layer", &collection, phase));
  EXPECT(plugin);
  return plugin;
}

IPluginV3OneRuntime& runtime_of(IPluginV3& plugin) {
  return *static_cast<IPluginV3OneRuntime*>(plugin.getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

// What is left of a layer once its builder is gone.
struct Layer {
  std::vector<TensorFormat> formats;
  size_t workspace_size;
  std::vector<int32_t> tactics;
  std::vector<StoredField> fields;
};

Layer build(IPluginCreatorV3One& creator, const std::vector<StoredField>& attributes, const Call& largest,
            bool channels_last) {
  const std::unique_ptr<IPluginV3> plugin(create(creator, attributes, TensorRTPhase::kBUILD)->clone());
  auto& builder = *static_cast<IPluginV3OneBuild*>(plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
  const int inputs = int(largest.size()) - 1;
  std::vector<DynamicPluginTensorDesc> tensors;
  for (const Tensor& tensor : largest)
    tensors.push_back({tensor.desc, tensor.desc.dims, tensor.desc.dims, tensor.desc.dims});
  Layer layer;
  for (int position = 0; position <= inputs; ++position) {
    PluginTensorDesc& desc = tensors[position].desc;
    if (channels_last) desc.format = desc.type == DataType::kFLOAT ? TensorFormat::kHWC : TensorFormat::kHWC8;
    if (!builder.supportsFormatCombination(position, tensors.data(), inputs, 1)) desc.format = TensorFormat::kLINEAR;
    EXPECT(builder.supportsFormatCombination(position, tensors.data(), inputs, 1));
    layer.formats.push_back(desc.format);
  }
  SUCCEED(builder.configurePlugin(tensors.data(), inputs, &tensors.back(), 1));
  layer.workspace_size = builder.getWorkspaceSize(tensors.data(), inputs, &tensors.back(), 1);
  std::vector<int32_t> offered(builder.getNbTactics());
  SUCCEED(builder.getValidTactics(offered.data(), int32_t(offered.size())));
  for (const int32_t tactic : offered) SUCCEED(runtime_of(*plugin).setTactic(tactic));
  // A stored engine may hold any tactic that the plugin takes, offered today or not. The first refusal is logged.
  for (int32_t tactic = 0; runtime_of(*plugin).setTactic(tactic) == 0; ++tactic) layer.tactics.push_back(tactic);
  const PluginFieldCollection& serialized = *runtime_of(*plugin).getFieldsToSerialize();
  for (const PluginField& field : std::span(serialized.fields, serialized.nbFields)) {
    const auto* data = static_cast<const char*>(field.data);
    layer.fields.push_back({field.name, field.type, {data, data + field.length * kFieldElementSize}});
  }
  return layer;
}

using DeviceMemory = std::unique_ptr<void, decltype(&cudaFree)>;

DeviceMemory allocate(size_t bytes) {
  void* pointer = nullptr;
  SUCCEED(cudaMalloc(&pointer, bytes));
  return {pointer, cudaFree};
}

void upload(const Tensor& tensor, void* target) {
  const std::vector<char> values = read_file(tensor.path);
  std::vector<char> stored(tensor.stored_bytes());
  for (int64_t i = 0; i < tensor.count(); ++i)
    std::memcpy(&stored.at(tensor.stored_at(i)), &values.at(i * tensor.element_size), tensor.element_size);
  SUCCEED(cudaMemcpy(target, stored.data(), stored.size(), cudaMemcpyHostToDevice));
}

void append_to_file(const Tensor& tensor, const void* source) {
  std::vector<char> stored(tensor.stored_bytes()), values(tensor.count() * tensor.element_size);
  SUCCEED(cudaMemcpy(stored.data(), source, stored.size(), cudaMemcpyDeviceToHost));
  for (int64_t i = 0; i < tensor.count(); ++i)
    std::memcpy(&values[i * tensor.element_size], &stored.at(tensor.stored_at(i)), tensor.element_size);
  std::ofstream(tensor.path, std::ios::binary | std::ios::app).write(values.data(), values.size());
}

void run(IPluginV3OneRuntime& plugin, const Layer& layer, Call call, cudaStream_t stream) {
  const int inputs = int(call.size()) - 1;
  const DeviceMemory workspace = allocate(layer.workspace_size);
  std::vector<DeviceMemory> memory;
  std::vector<void*> data;
  std::vector<PluginTensorDesc> descs;
  for (int i = 0; i <= inputs; ++i) {
    call[i].desc.format = layer.formats[i];
    descs.push_back(call[i].desc);
    data.push_back(memory.emplace_back(allocate(call[i].stored_bytes())).get());
    if (i < inputs) upload(call[i], data[i]);
  }
  const auto enqueue = [&] {
    return plugin.enqueue(descs.data(), &descs.back(), data.data(), &data.back(), workspace.get(), stream);
  };
  for (const int32_t tactic : layer.tactics) {
    SUCCEED(plugin.setTactic(tactic));
    SUCCEED(plugin.onShapeChange(descs.data(), inputs, &descs.back(), 1));
    for (const bool captured : {false, true}) {
      constexpr int kPoison = 0xFF;  // NaN in every float type
      SUCCEED(cudaMemset(data.back(), kPoison, call.back().stored_bytes()));
      if (workspace) SUCCEED(cudaMemset(workspace.get(), kPoison, layer.workspace_size));
      SUCCEED(cudaDeviceSynchronize());
      if (captured) {
        cudaGraph_t graph;
        cudaGraphExec_t executable;
        SUCCEED(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        SUCCEED(enqueue());
        SUCCEED(cudaStreamEndCapture(stream, &graph));
        SUCCEED(cudaGraphInstantiateWithFlags(&executable, graph, 0));
        SUCCEED(cudaGraphLaunch(executable, stream));
        SUCCEED(cudaGraphExecDestroy(executable));
        SUCCEED(cudaGraphDestroy(graph));
      } else {
        SUCCEED(enqueue());
      }
      SUCCEED(cudaStreamSynchronize(stream));
      append_to_file(call.back(), data.back());
    }
  }
}

void run_job(IPluginCreatorV3One& creator, cudaStream_t stream) {
  std::vector<StoredField> attributes(read());
  for (StoredField& field : attributes)
    field = {read<std::string>(), read<std::string>() == "int32" ? PluginFieldType::kINT32 : PluginFieldType::kFLOAT32,
             read_file(read<std::string>())};
  std::vector<Call> calls(read());
  for (Call& call : calls) call = read_call();
  for (const bool channels_last : {false, true}) {
    const Layer layer = build(creator, attributes, calls[0], channels_last);
    if (channels_last && layer.formats[0] == TensorFormat::kLINEAR) continue;
    const std::unique_ptr<IPluginV3> attached(
        runtime_of(*create(creator, layer.fields, TensorRTPhase::kRUNTIME)).attachToContext(nullptr));
    for (const Call& call : calls) run(runtime_of(*attached), layer, call, stream);
  }
}

int main(int argc, char** argv) try {
  EXPECT(argc == 2);
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  int32_t count;
  const auto creators =
      reinterpret_cast<IPluginCreatorInterface* const* (*)(int32_t&)>(dlsym(library, "getCreators"))(count);
  cudaStream_t stream;
  SUCCEED(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  for (std::string name; std::cin >> name;) {
    std::cout << name << std::endl;
    IPluginCreatorV3One* creator = nullptr;
    for (IPluginCreatorInterface* entry : std::span(creators, count))
      if (auto* candidate = static_cast<IPluginCreatorV3One*>(entry); name == candidate->getPluginName())
        creator = candidate;
    EXPECT(creator);
    run_job(*creator, stream);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
