// The epilogue as a custom op.
#include <functional>
#include <numeric>

#include "onnxruntime/epilogue.h"
#include "onnxruntime/op.h"

namespace dk::ort {
namespace {

constexpr dk_input kInputs[] = {{"x", "", DK_VALUE, 0},
                                {"scale", "C", DK_COORDINATE, 0},
                                {"bias", "C", DK_COORDINATE, 0},
                                {"residual", "", DK_VALUE, DK_OPTIONAL}};

struct EpilogueNode : NodeKernel {
  EpilogueNode(bool on_gpu, const NodeInfo* info) : on_gpu(on_gpu) {
    check(api::KernelInfoGetAttribute_int64(info, "activation", &activation));
    check(api::KernelInfoGetAttribute_float(info, "slope", &slope));
    require(activation >= 0 && activation < int64_t(Activation::kCount), "there is no activation ", activation);
  }

  void compute(Context* context) const override {
    const Inputs inputs(context);
    const dk_tensor &x = inputs.tensors[0], &residual = inputs.tensors[3];
    require(x.rank >= 1 && x.rank <= DK_MAX_RANK, "x must have from 1 to ", int(DK_MAX_RANK), " axes");
    const int64_t channels = x.shape[x.rank - 1];
    for (const dk_tensor& vector : {inputs.tensors[1], inputs.tensors[2]})
      require(vector.dtype == DK_FLOAT32 && vector.rank == 1 && vector.shape[0] == channels,
              "scale and bias must be float32, with a number for each channel");
    require(residual.dtype == DK_ABSENT || (residual.rank == x.rank && std::ranges::equal(residual.shape, x.shape)),
            "the file declares one shape for two tensors that are added, and they differ");
    OrtValue* result;
    Epilogue epilogue{.x = inputs.data[0],
                      .residual = inputs.data[3],
                      .scale = static_cast<float*>(inputs.data[1]),
                      .bias = static_cast<float*>(inputs.data[2]),
                      .output = nullptr,
                      .size = std::accumulate(x.shape, x.shape + x.rank, int64_t{1}, std::multiplies()),
                      .channels = channels,
                      .activation = Activation(activation),
                      .slope = slope};
    check(api::KernelContext_GetOutput(context, 0, x.shape, x.rank, &result));
    check(api::GetTensorMutableData(result, &epilogue.output));
    on_gpu ? run_epilogue_cuda(epilogue, stream_of(context)) : run_epilogue_cpu(epilogue);
  }

  bool on_gpu;
  int64_t activation;
  float slope;
};

}  // namespace

const dk_operator kEpilogue = {"Epilogue", kInputs, nullptr,  int32_t(std::size(kInputs)), 0, 0, kLikeFirstInput,
                               {},         0,       DK_ABSENT};

NodeKernel* create_epilogue(const Variant& variant, const NodeInfo* info) {
  return new EpilogueNode(variant.on_gpu, info);
}

}  // namespace dk::ort
