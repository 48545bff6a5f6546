// One IPluginV3, and one creator, for every operator in the table.
#include <numeric>

#include "tensorrt/conversions.h"
#include "tensorrt/entry_points.h"
#include "tensorrt/errors.h"

namespace dk::trt {
namespace {

using namespace nvinfer1;

constexpr const char* kPluginVersion = "1";

template <class Body>
int32_t status_of(Body body) noexcept {
  return guarded(-1, [&] {
    body();
    return 0;
  });
}

// One run's tensors, validated.
struct Run {
  Run(const dk_trt_plugin* plugin, const PluginTensorDesc* inputs, int32_t count, const PluginTensorDesc& output) {
    throw_on_failure(dk_trt_check_shapes(plugin, Tensors(inputs, count, output).data, count, tensors, &workspace_size));
  }

  dk_tensor tensors[DK_MAX_INPUTS + 1];
  size_t workspace_size;
};

class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
 public:
  explicit Plugin(std::shared_ptr<const SharedPlugin> shared, int32_t tactic = 0)
      : shared_(std::move(shared)), plugin_(shared_->get()), op_(*plugin_->op), tactic_(tactic) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    switch (type) {
      case PluginCapabilityType::kCORE: return static_cast<IPluginV3OneCore*>(this);
      case PluginCapabilityType::kBUILD: return static_cast<IPluginV3OneBuild*>(this);
      case PluginCapabilityType::kRUNTIME: return static_cast<IPluginV3OneRuntime*>(this);
    }
    return nullptr;
  }

  IPluginV3* clone() noexcept override { return new (std::nothrow) Plugin(shared_, tactic_); }

  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kDomain; }

  int32_t getNbOutputs() const noexcept override { return 1; }
  const char* getTimingCacheID() noexcept override { return plugin_->timing_cache_id; }
  const char* getMetadataString() noexcept override { return plugin_->description; }

  int32_t getOutputDataTypes(DataType* outputs, int32_t, const DataType* inputs,
                             int32_t count) const noexcept override {
    return status_of([&] {
      require(count > 0, op_.name, ": the input ", op_.inputs[0].name, " is missing");
      outputs[0] = DataType(dk_trt_output_type(plugin_, int32_t(inputs[0])));
    });
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t count, const DimsExprs*, int32_t, DimsExprs* outputs,
                          int32_t, IExprBuilder& expressions) noexcept override {
    return status_of([&] {
      outputs[0].nbDims = op_.output_rank;
      for (int i = 0; i < op_.output_rank; ++i) {
        const IDimensionExpr*& extent = outputs[0].d[i] = nullptr;
        if (const int32_t fixed = dk_fixed_extent(plugin_->kernel, i)) {
          extent = expressions.constant(fixed);
          continue;
        }
        for (const auto [input, axis] : std::span(op_.output_shape[i].factors, op_.output_shape[i].count)) {
          const dk_input& entry = op_.inputs[input];
          require(input < count, op_.name, ": the input ", entry.name, " is missing");
          require(axis < inputs[input].nbDims, op_.name, ": ", entry.name, " must have the axes [", entry.axes,
                  "], but has ", inputs[input].nbDims);
          const IDimensionExpr* factor = inputs[input].d[axis];
          extent = extent ? expressions.operation(DimensionOperation::kPROD, *extent, *factor) : factor;
        }
      }
    });
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors, int32_t input_count,
                                 int32_t) noexcept override {
    if (position < 0 || position > std::min<int>(input_count, DK_MAX_INPUTS)) return false;
    // TensorRT has filled in only the tensors up to `position`.
    return dk_trt_supports_format(plugin_, Tensors(tensors, position, tensors[position]).data, input_count, position);
  }

  // Fails here, where TensorRT takes notice, for whatever would fail in getWorkspaceSize.
  int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t count, const DynamicPluginTensorDesc* outputs,
                          int32_t) noexcept override {
    return status_of([&] { max_workspace_size(inputs, count, outputs[0]); });
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t count, const DynamicPluginTensorDesc* outputs,
                          int32_t) const noexcept override {
    return guarded(size_t{0}, [&] { return max_workspace_size(inputs, count, outputs[0]); });
  }

  int32_t getNbTactics() noexcept override { return dk_timed_tactic_count(plugin_->kernel); }

  int32_t getValidTactics(int32_t* tactics, int32_t count) noexcept override {
    std::iota(tactics, tactics + count, 1);
    return count == getNbTactics() ? 0 : -1;
  }

  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return shared_->serialized_fields(); }

  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }

  int32_t setTactic(int32_t tactic) noexcept override {
    return status_of([&] {
      throw_on_failure(dk_trt_check_tactic(plugin_, tactic));
      tactic_ = tactic;
    });
  }

  int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t count, const PluginTensorDesc* outputs,
                        int32_t) noexcept override {
    input_count_ = 0;  // after a failure, no enqueue may run
    return status_of([&] {
      Run(plugin_, inputs, count, outputs[0]);
      input_count_ = count;
    });
  }

  int32_t enqueue(const PluginTensorDesc* input_descs, const PluginTensorDesc* output_descs, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    return status_of([&] {
      require(input_count_, op_.name, " can't run, because its input shapes were refused or never set");
      const Run run(plugin_, input_descs, input_count_, output_descs[0]);
      void* data[DK_MAX_INPUTS + 1];
      for (int i = 0; i < input_count_; ++i) data[i] = const_cast<void*>(inputs[i]);
      data[input_count_] = outputs[0];
      throw_on_failure(dk_run_cuda(plugin_->kernel, run.tensors, input_count_, &run.tensors[input_count_], data,
                                   workspace, run.workspace_size, tactic_, stream));
    });
  }

 private:
  size_t max_workspace_size(const DynamicPluginTensorDesc* inputs, int32_t count,
                            const DynamicPluginTensorDesc& output) const {
    size_t size;
    throw_on_failure(dk_trt_check_profile(plugin_, Tensors(inputs, count, output).data, count, &size));
    return size;
  }

  const std::shared_ptr<const SharedPlugin> shared_;
  const dk_trt_plugin* const plugin_;
  const dk_operator& op_;
  int32_t tactic_;
  int32_t input_count_ = 0;  // enqueue is not told it
};

class Creator final : public IPluginCreatorV3One {
 public:
  explicit Creator(const dk_operator& op) : op_(op) {
    for (const dk_attribute& attribute : attributes_of(op))
      names_.emplace_back(attribute.name, nullptr,
                          attribute.is_float ? PluginFieldType::kFLOAT32 : PluginFieldType::kINT32, 0);
    collection_ = {int32_t(names_.size()), names_.data()};
  }

  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kDomain; }
  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* fields, TensorRTPhase phase) noexcept override {
    return guarded<IPluginV3*>(nullptr, [&] {
      return new Plugin(std::make_shared<const SharedPlugin>(op_, fields, phase == TensorRTPhase::kRUNTIME));
    });
  }

 private:
  const dk_operator& op_;
  std::vector<PluginField> names_;
  PluginFieldCollection collection_{};
};

// Never freed: TensorRT's registry uses its creators as it shuts down, which may be after this library's destructors.
const std::vector<IPluginCreatorInterface*>* make_creators() {
  auto* creators = new std::vector<IPluginCreatorInterface*>;
  for (int i = 0; const dk_operator* op = dk_operator_at(i); ++i) creators->push_back(new Creator(*op));
  return creators;
}

}  // namespace
}  // namespace dk::trt

nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  count = 0;
  return dk::trt::guarded<nvinfer1::IPluginCreatorInterface* const*>(nullptr, [&] {
    static const auto* creators = dk::trt::make_creators();
    count = int32_t(creators->size());
    return creators->data();
  });
}
